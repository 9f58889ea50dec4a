#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "backend/devices.hpp"
#include "cli/commands/commands.hpp"
#include "cli/terminal/output.hpp"
#include "cli/terminal/survey.hpp"

namespace tensorshm::cli {
namespace {

std::string label(const char* name, std::string_view value) {
  std::string out = fmt::format("{}=\"", name);
  for (const char byte : printable(value)) {
    if (byte == '\\' || byte == '"') out += '\\';
    out += byte;
  }
  return out + '"';
}

/// Prometheus's text format, which wants each metric's samples together and each series once.
class Exposition {
 public:
  /// Values with the same labels add up. A name that ends in "_total" is a counter.
  void add(const char* name, const char* help, const std::vector<std::string>& labels,
           std::uint64_t value) {
    Metric& metric = metrics_[name];
    metric.help = help;
    metric.series[labels.empty() ? "" : fmt::format("{{{}}}", fmt::join(labels, ","))] += value;
  }

  void print() const {
    for (const auto& [name, metric] : metrics_) {
      fmt::print("# HELP tensorshm_{0} {1}\n# TYPE tensorshm_{0} {2}\n", name, metric.help,
                 name.ends_with("_total") ? "counter" : "gauge");
      for (const auto& [labels, value] : metric.series) {
        fmt::print("tensorshm_{}{} {}\n", name, labels, value);
      }
    }
  }

 private:
  struct Metric {
    const char* help = "";
    std::map<std::string, std::uint64_t> series;
  };

  std::map<std::string_view, Metric> metrics_;
};

void expose_daemon(Exposition& out, const Survey& survey) {
  const protocol::Status::Reply& status = survey.status;
  out.add("build_info", "The daemon's release.", {label("release", status.release)}, 1);
  out.add("uptime_seconds", "How long the daemon has run.", {}, status.uptime_seconds);
  out.add("connections", "Open connections to the daemon.", {}, status.clients);
  out.add("entries", "Entries in the store.", {}, survey.entries.size());
  out.add("channels", "Channels in the store.", {}, survey.channels.size());
  out.add("caches", "Block caches in the store.", {}, survey.caches.size());
  for (const DeviceMemory& memory : survey.memory) {
    std::vector labels{label("device", memory.device)};
    if (memory.sample.kind != DeviceKind::cpu) {
      labels.push_back(label("uuid", describe_uuid(memory.sample.kind, memory.sample.device_uuid)));
    }
    out.add("memory_used_bytes", "Memory that counts against a limit.", labels,
            memory.counted_bytes());
    if (memory.account.limit_bytes)
      out.add("memory_limit_bytes", "The most that the store may hold.", labels,
              *memory.account.limit_bytes);
    out.add("memory_evictable_bytes", "Memory that could give way now.", labels,
            memory.account.evictable_bytes);
    out.add("evictions_total", "Entries that have given way.", labels, memory.account.evictions);
    if (memory.sample.kind == DeviceKind::cpu) {
      out.add("dropped_spares_total", "Spares that have given way.", {},
              memory.account.dropped_spares);
    }
    labels.emplace_back();
    for (const auto& [use, bytes] : {std::pair{"entries", memory.entry_bytes},
                                     {"spares", memory.spare_bytes},
                                     {"old_versions", memory.old_bytes},
                                     {"channels", memory.channel_bytes},
                                     {"caches", memory.cache_bytes},
                                     {"other", memory.other_bytes}}) {
      labels.back() = label("use", use);
      out.add("memory_bytes", "Memory that the store keeps alive.", labels, bytes);
    }
  }
}

void expose_version(Exposition& out, const ListedVersion& listed) {
  const EntryInfo& info = listed.info;
  const std::vector name{label("name", info.name)};
  if (listed.current) {
    out.add("entry_version", "The current version's number.", name, info.version);
    out.add("entry_bytes", "The size of its tensors.", name, info.nbytes);
    out.add("entry_tensors", "How many tensors it has.", name, info.tensor_count);
    out.add("entry_holders", "Processes that hold it.", name, info.holders.size());
    out.add("entry_spares", "How many spares it has.", name, info.spares.size());
    out.add("entry_last_used_timestamp_seconds", "When it was last used.", name,
            std::chrono::system_clock::to_time_t(info.last_used));
  }
  if (info.evictable) {
    out.add("entry_evicted", "Whether it waits on the host.", name, info.evicted_from ? 1 : 0);
    out.add("entry_evictions_total", "How often this version has left its GPU.", name,
            listed.evictions);
  }
  // Zero for an entry with none, so that a graph shows when they have gone.
  const std::uint64_t old = listed.current ? 0 : 1;
  out.add("old_versions", "Replaced or removed versions that are still held.", name, old);
  out.add("old_version_bytes", "The size of their tensors.", name, old * info.nbytes);
  for (const Holder& holder : info.holders) {
    out.add(
        "held_bytes", "The size of the versions that a process holds.",
        {name[0], label("state", listed.current ? "current" : "old"),
         label("pid", std::to_string(holder.pid)), label("command", program_of(holder.command))},
        info.nbytes);
  }
}

void expose_channel(Exposition& out, const protocol::ChannelReport& report) {
  const std::vector name{label("name", report.name)};
  const auto senders = static_cast<std::size_t>(std::ranges::count_if(report.members, is_sender));
  std::uint64_t held = 0;
  for (const protocol::MemberReport& member : report.members) held += member.held;
  out.add("channel_senders", "Senders that are connected.", name, senders);
  out.add("channel_receivers", "Receivers that are connected.", name,
          report.members.size() - senders);
  out.add("channel_capacity_bytes", "The senders' capacities.", name, report.capacity_bytes);
  out.add("channel_depth_messages", "The senders' depths.", name, report.depth);
  out.add("channel_waiting_messages", "Messages that somebody is yet to receive.", name,
          report.waiting);
  out.add("channel_held_messages", "Messages that receivers hold.", name, held);
  out.add("channel_sent_messages_total", "Messages sent.", name, report.sent);
  out.add("channel_sent_bytes_total", "Bytes sent.", name, report.sent_bytes);
  out.add("channel_dropped_messages_total", "Messages that lossy receivers missed.", name,
          report.dropped);
  out.add("channel_lost_messages_total", "Messages that receivers held when they died.", name,
          report.lost);
}

void expose_group(Exposition& out, const protocol::GroupReport& report) {
  const std::vector name{label("name", report.name)};
  out.add("group_size", "Ranks that the group needs.", name, report.size);
  for (const protocol::RankReport& rank : report.ranks) {
    out.add("group_steps_total", "Steps that a rank has reached.",
            {name[0], label("rank", std::to_string(rank.rank))}, rank.steps);
  }
}

void expose_cache(Exposition& out, const protocol::CacheReport& report) {
  const std::vector name{label("name", report.name)};
  out.add("cache_blocks", "Blocks that it has.", name, report.blocks);
  out.add("cache_capacity_blocks", "Blocks that it has room for.", name, report.capacity_blocks);
  out.add("cache_block_bytes", "The size of a block.", name, report.block_bytes);
  out.add("cache_holders", "How many times it is open.", name, report.members.size());
  out.add("cache_hits_total", "Keys that were found.", name, report.hits);
  out.add("cache_misses_total", "Keys that were not found.", name, report.misses);
  out.add("cache_evictions_total", "Blocks that have given way.", name, report.evictions);
}

}  // namespace

int run_metrics(const Arguments& arguments) {
  std::optional<Survey> survey;
  try {
    const Store store = connect_to_running(arguments);
    survey = take_survey(store, ChannelMeter().read(store, ""));
  } catch (const NotFound&) {
    // That no daemon runs is a measurement too.
  }
  Exposition out;
  out.add("up", "Whether a daemon runs.", {}, survey ? 1 : 0);
  if (survey) {
    expose_daemon(out, *survey);
    for (const ListedVersion& listed : survey->entries) expose_version(out, listed);
    for (const ListedVersion& listed : survey->old_versions) expose_version(out, listed);
    for (const ListedChannel& listed : survey->channels) expose_channel(out, listed.report);
    for (const protocol::GroupReport& report : survey->groups) expose_group(out, report);
    for (const protocol::CacheReport& report : survey->caches) expose_cache(out, report);
  }
  out.print();
  return 0;
}

}  // namespace tensorshm::cli
