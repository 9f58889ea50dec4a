#pragma once

#include <map>
#include <ranges>
#include <string>

#include "core/limits.hpp"
#include "core/text.hpp"
#include "daemon/server/context.hpp"

namespace tensorshm::daemon {

/// Things that members join, such as channels, by name. The first member makes one, and it goes
/// once its settle() says that nothing is left of it.
///
/// `T` has a `Saved` record with an `id` and a `layout`, whose descriptor is its control block.
template <class T>
class Registry : public NameOwner {
 public:
  using Saved = typename T::Saved;

  std::size_t size() const override { return all_.size(); }
  bool contains(const std::string& name) override { return settle(name) != nullptr; }

 protected:
  /// Goes on from what the replicated state has.
  Registry(Context& context, const Kind& kind) : NameOwner(kind), context_(context) {
    context.names.add(*this);
    context.state.for_each<Saved>([this](const auto& name, const Saved& saved, const auto& fds) {
      add(name, saved, fds.front());
    });
  }

  Context& context() const { return context_; }
  /// Just before it goes.
  virtual void on_end(const std::string& /*name*/, const T& /*ending*/) {}

  /// Null if there is none, or nothing is left of it.
  T* settle(std::string name) {  // NOLINT(performance-*): the name may outlive its thing.
    const auto found = all_.find(name);
    if (found == all_.end()) return nullptr;
    if (found->second.settle()) return &found->second;
    on_end(name, found->second);
    found->second.dissolve();
    all_.erase(found);
    return nullptr;
  }
  auto all() { return std::views::values(all_); }
  void settle_all() {
    for (auto at = all_.begin(); at != all_.end();) settle((at++)->first);
  }

  /// Calls `admit(T&)`, after `make()` has given a record and a control block if the name is free.
  template <class Make, class Admit>
  void find_or_make(const std::string& name, std::uint32_t layout, const Make& make,
                    const Admit& admit) {
    if (layout == 0 || layout > Saved::newest_layout) {
      fail<Unsupported>(
          "the client has {} layout {} and the daemon has layout {}; run `tensorshm restart` from "
          "the client's installation",
          kind().one, layout, Saved::newest_layout);
    }
    check_name(name);
    T* found = settle(name);
    if (found == nullptr) {
      auto [saved, control] = make();
      saved.layout = layout;
      context_.account.check_room({.overhead_bytes = control.size_bytes()});
      found = &add(name, saved, os::share(std::move(control)));
    } else if (found->saved().layout != layout) {
      fail<Conflict>(
          "{} {} has layout {}, and this member's options need layout {}; give all members the "
          "same options, or use another name",
          kind().one, quote(name), found->saved().layout, layout);
    }
    try {
      admit(*found);
    } catch (const Error&) {
      settle(name);
      throw;
    }
  }

  /// Null if there is none. It may have ended.
  T* find(const std::string& name) {
    const auto found = all_.find(name);
    return found != all_.end() ? &found->second : nullptr;
  }
  /// Throws NotFound unless the name still stands for that one.
  T& at(const std::string& name, const Id& id) {
    if (T* found = find(name); found != nullptr && found->saved().id == id) return *found;
    fail<NotFound>("the daemon does not know {} {}", kind().one, quote(name));
  }

  /// Answers a request for the first report after a name.
  template <class Next>
  void next_report(Call& call, const Next& request) {
    std::optional<decltype(std::declval<T>().report())> report;
    for (std::string after = request.after; !report;) {
      const auto next =
          after < request.prefix ? all_.lower_bound(request.prefix) : all_.upper_bound(after);
      if (next == all_.end() || !next->first.starts_with(request.prefix)) break;
      after = next->first;
      if (const T* found = settle(after)) report = found->report();
    }
    call.session.reply(typename Next::Reply{std::move(report)});
  }

 private:
  T& add(const std::string& name, const Saved& saved, const os::SharedFd& control) {
    const auto on_change = [this, name] { settle(name); };
    return all_.try_emplace(name, context_, name, saved, control, on_change).first->second;
  }

  Context& context_;
  std::map<std::string, T> all_;
};

}  // namespace tensorshm::daemon
