// The constructor that programs built with the first release's shorter ReceiverOptions call, under
// both of the names that the compiler gave it then. Its first argument is the object.

#include <memory>

#include "tensorshm/channel.hpp"

namespace tensorshm::first_release {

struct ReceiverOptions {
  std::optional<std::uint64_t> keep_last;
  std::uint64_t senders;
  bool copy_on_write;
};

TENSORSHM_API void
make_receiver(Receiver* self, const Store& store, std::string_view name, const ReceiverOptions& options) asm(
    "_ZN9tensorshm8ReceiverC1ERKNS_5StoreESt17basic_string_viewIcSt11char_traitsIcEERKNS_15"
    "ReceiverOptionsE");
TENSORSHM_API void
make_receiver_as_base(Receiver* self, const Store& store, std::string_view name, const ReceiverOptions& options) asm(
    "_ZN9tensorshm8ReceiverC2ERKNS_5StoreESt17basic_string_viewIcSt11char_traitsIcEERKNS_15"
    "ReceiverOptionsE");

void make_receiver(Receiver* self, const Store& store, std::string_view name,
                   const ReceiverOptions& options) {
  const tensorshm::ReceiverOptions today{options.keep_last, options.senders, options.copy_on_write};
  std::construct_at(self, store, name, today);
}

void make_receiver_as_base(Receiver* self, const Store& store, std::string_view name,
                           const ReceiverOptions& options) {
  make_receiver(self, store, name, options);
}

}  // namespace tensorshm::first_release
