// The requests about memory.

#include "daemon/entries/entries.hpp"
#include "os/memfd.hpp"

namespace tensorshm::daemon {

void Entries::give_way(const Footprint& wanted, const std::string& kept_name) {
  if (catalog_.tiered().empty()) return;
  Tiers::Aftermath after = evictor_.give_way(wanted, kept_name, os::Clock::now());
  if (!after.is_empty()) conclude({}, std::move(after), {});
}

void Entries::room(Call& call, const protocol::Room& room) {
  give_way({room.regions});
  context_.account.check_room({room.regions});
  call.session.reply(protocol::Nothing{});
}

void Entries::reserve(Call& call, const protocol::Reserve& reserve) {
  os::Fd witness = call.take_last_fd();
  if (!os::is_sealed(witness)) fail<FormatError>("a reservation needs a sealed memfd");
  Evictor::Decision decision = evictor_.decide(reserve, os::share(std::move(witness)),
                                               call.session.peer().process, os::Clock::now());
  protocol::Reserve::Reply reply{decision.step, decision.regions, decision.carried.value_or("")};
  std::vector<os::SharedFd> fds;
  try {
    if (decision.carried) reply.found = catalog_.current(reply.name);
    if (reply.found.version != 0)
      fds = open(call, reply.name, reply.found, decision.step != Evictor::Step::copy);
  } catch (const Error&) {
    conclude(call.id, std::move(decision.after), {});
    throw;
  }
  if (decision.after.is_empty()) {
    context_.state.commit(ReplicatedState::Wait::no);
    return call.session.reply(reply, fds);
  }
  conclude(call.id, std::move(decision.after), [reply, fds](Session& it) { it.reply(reply, fds); });
}

void Entries::park(Call& call, const protocol::Park& park) {
  Tiers::Aftermath after;
  const protocol::Park::Reply reply{tiers_.park(park.name, after)};
  if (reply.is_parked) call.log("parked", park.name);
  conclude(call.id, std::move(after), [reply](Session& it) { it.reply(reply); });
}

void Entries::usage(Call& call, const protocol::Usage& usage) {
  protocol::Usage::Reply body = context_.account.usage();
  if (!usage.waits_for_freeing) {
    tiers_.complete(body);
    return call.session.reply(body);
  }
  context_.closer.after_all([this, id = call.id, body] {
    if (Session* session = connections_.find(id)) session->reply(body);
  });
}

}  // namespace tensorshm::daemon
