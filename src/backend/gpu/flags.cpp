#include <array>
#include <atomic>

#include "backend/gpu/device.hpp"
#include "backend/gpu/host_flags.hpp"
#include "os/wait.hpp"

namespace tensorshm::gpu {
namespace {

struct alignas(65536) FlagPage {
  std::array<std::uint32_t, 16384> words{};
};

/// What streams can do with flags.
enum class FlagSupport : std::uint8_t { unknown, nothing, writes, writes_and_waits };

class GpuFlags final : public Job<Flags> {
 public:
  using Job::Job;

  void attach(Range pages) override {
    const Scope scope(gpu_);
    flag_support();  // Now, so that no message has to wait for it.
    calls_.check(calls_.register_host(pages, HostUse::kernels),
                 "give the GPU access to shared flags");
  }

  // Left registered, these addresses could never be registered again.
  void detach(Range pages) noexcept override {
    gpu_.clean_up([&] {
      calls_.unregister_host(pages.data());
      finish_host_flags(pages);
    });
  }

  void set(StreamRef stream, std::uint32_t* flag, std::uint32_t value) override {
    const Scope scope(gpu_);
    if (flag_support() == FlagSupport::nothing) {
      Event mark(gpu_.backend());
      mark.record(stream);
      return set_from_host(std::move(mark), flag, value);
    }
    void* address = nullptr;
    calls_.check(calls_.host_on_device(flag, address), "find a flag's GPU address");
    calls_.check(calls_.write_flag(stream, address, value), "set a flag from a stream");
  }

  void* on_device(void* flags) override {
    const Scope scope(gpu_);
    void* address = nullptr;
    calls_.check(calls_.host_on_device(flags, address), "find a flag's GPU address");
    return address;
  }

  FlagWaits waits() override {
    if (flag_support() != FlagSupport::writes_and_waits) return FlagWaits::none;
    return calls_.vendor().waits_everywhere ? FlagWaits::everywhere : FlagWaits::in_side_streams;
  }

  void await(StreamRef stream, std::uint32_t* flag) override {
    const Scope scope(gpu_);
    calls_.check(calls_.await_flag(stream, flag), "make a stream wait for a flag");
  }

 private:
  FlagSupport flag_support() {
    if (flag_support_ == FlagSupport::unknown) {
      const Scope scope(gpu_);
      const std::lock_guard lock(gpu_.trial_mutex());
      if (flag_support_ == FlagSupport::unknown) flag_support_ = try_flags();
    }
    return flag_support_;
  }

  FlagSupport try_flags() {
    constexpr std::string_view action = "try out a stream's flags";
    if (trial_flags_ == nullptr) {
      // It stays registered, since undoing that would wait for the whole GPU.
      auto page = std::make_unique<FlagPage>();
      calls_.check(
          calls_.register_host(std::as_writable_bytes(std::span(page->words)), HostUse::kernels),
          action);
      trial_flags_ = std::move(page);
    }
    auto* const words = static_cast<std::uint32_t*>(on_device(trial_flags_->words.data()));
    if (!gpu_.is_offered(calls_.write_flag(gpu_.trial_stream(), words, 1), action))
      return FlagSupport::nothing;
    Event written(gpu_.backend());
    written.record(gpu_.trial_stream());
    // A GPU that is too busy to show it is taken at its word.
    const os::Deadline patience(std::chrono::milliseconds(100));
    if (os::poll_until(patience, [&] { return written.reached(); }) &&
        std::atomic_ref(trial_flags_->words[0]).load() != 1) {
      return FlagSupport::nothing;
    }
    return gpu_.is_offered(calls_.await_flag(gpu_.trial_stream(), words), action)
               ? FlagSupport::writes_and_waits
               : FlagSupport::writes;
  }

  std::unique_ptr<FlagPage> trial_flags_;
  std::atomic<FlagSupport> flag_support_{FlagSupport::unknown};
};

}  // namespace

std::unique_ptr<Flags> make_flags(GpuDevice& gpu) { return std::make_unique<GpuFlags>(gpu); }

}  // namespace tensorshm::gpu
