#include "models/h3/qkv_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "io/layer_reader.h"

namespace halfbyte::models::h3 {
namespace {

constexpr const char* kHeaderKey = "halfbyte_qkv_order";
constexpr const char* kAssumedBanded = "assumed banded";
constexpr const char* kAdvice =
    "The wrong order gives noise without an error. Pass --qkv-order interleaved for tensors from MiniMax's shards, or "
    "--qkv-order banded for tensors from a ComfyUI file";

constexpr int64_t kRowsPerHead = 8;
constexpr int64_t kMostWeightsRead = int64_t{24} << 20;
constexpr int kMostThreads = 8;

/// Some numbers for each run of a head's rows, in the file's order.
using Features = std::vector<std::vector<double>>;

bool any_ends_with(const std::vector<std::string>& names, std::string_view end) {
  return std::ranges::any_of(names, [&](const std::string& name) { return name.ends_with(end); });
}

/// The sum of squares within q, k and v, if the heads are in `order`.
double spread(const Features& heads, QkvOrder order) {
  const size_t count = heads.size() / 3;
  // Heads that are all alike tell nothing, however their sums round.
  double total = 1e-6 * static_cast<double>(heads.size() * heads[0].size());
  for (size_t band = 0; band < 3; ++band) {
    for (size_t i = 0; i < heads[0].size(); ++i) {
      double sum = 0;
      for (size_t head = 0; head < count; ++head) {
        const double value = heads[order == QkvOrder::banded ? band * count + head : 3 * head + band][i];
        sum += value;
        total += value * value;
      }
      total -= sum * sum / static_cast<double>(count);
    }
  }
  return total;
}

/// Training makes a head of q more like the other heads of q than like those of k or v, both in its size and in which
/// inputs it weighs. For n heads in three groups, an analysis of variance has p = (within / total)^((n - 3) / 2). This
/// is ln(p if interleaved / p if banded), summed over those two features.
double log_odds_of_bands(const io::Checkpoint& checkpoint, const std::string& name, int64_t head_rows,
                         ThreadPool& workers) {
  const io::StoredLayer& layer = checkpoint.stored(name);
  ThreadPool threads(1);
  const io::LayerReader reader(checkpoint.files(), layer, 0, threads);
  Features sizes(static_cast<size_t>(layer.info.rows / head_rows));
  Features profiles(sizes.size());
  workers.run(std::ssize(sizes), [&](int64_t head, int /*worker*/) {
    const int64_t begin = head * head_rows;
    const Tensor rows = reader.rows(begin, begin + std::min(head_rows, kRowsPerHead)).dequantize(threads);
    std::vector<double> energy(static_cast<size_t>(layer.info.cols));
    for (int64_t row = 0; row < rows.rows(); ++row) {
      const float* weights = rows.row<float>(row);
      for (size_t i = 0; i < energy.size(); ++i) energy[i] += static_cast<double>(weights[i]) * weights[i];
    }
    const double mean = std::accumulate(energy.begin(), energy.end(), 0.0) / static_cast<double>(energy.size());
    if (mean == 0 || !std::isfinite(mean)) return;
    // The floor keeps a column that rounded to zeros from outweighing the rest.
    for (double& share : energy) share = std::log(share / mean + 0.01);
    sizes[head] = {std::log(mean)};
    profiles[head] = std::move(energy);
  });
  if (std::ranges::any_of(sizes, &std::vector<double>::empty)) return 0;
  const auto log_ratio = [](const Features& heads) {
    return std::log(spread(heads, QkvOrder::interleaved) / spread(heads, QkvOrder::banded));
  };
  return static_cast<double>(sizes.size() - 3) / 2 * (log_ratio(sizes) + log_ratio(profiles));
}

QkvVerdict order_in_weights(const io::Checkpoint& checkpoint) {
  double log_odds = 0;
  int layers = 0;
  int64_t weights_read = 0;
  ThreadPool workers(checkpoint.files().file_bytes() > kMostWeightsRead ? std::min(available_cores(), kMostThreads)
                                                                        : 1);
  for (const std::string& name : checkpoint.layers()) {
    const int64_t head_rows = qkv_head_rows(checkpoint, name);
    if (head_rows == 0 || weights_read >= kMostWeightsRead) continue;
    weights_read += checkpoint.info(name).rows / head_rows * kRowsPerHead * checkpoint.info(name).cols;
    try {
      log_odds += log_odds_of_bands(checkpoint, name, head_rows, workers);
    } catch (const Error&) {
      continue;  // a damaged layer tells nothing, and is refused when it is loaded
    }
    // Random weights give each layer log odds of variance 2, so they pass this less than once in a million times.
    if (std::abs(log_odds) < 10 + 6 * std::sqrt(++layers)) continue;
    return {log_odds > 0 ? QkvOrder::banded : QkvOrder::interleaved,
            cat("the statistics of the weights in ", layers, " layer(s)")};
  }
  return {};
}

QkvVerdict declared_order(const io::Checkpoint& checkpoint) {
  if (const auto stated = checkpoint.metadata().find(kHeaderKey); stated != checkpoint.metadata().end()) {
    if (stated->second == kAssumedBanded) return {QkvOrder::banded, "convert assumed it of this file's source", true};
    return {io::parse_qkv_order(stated->second), "the file's header says so"};
  }
  if (any_ends_with(checkpoint.names(), kTimeTable)) return {QkvOrder::banded, "adaln_t_table marks a ComfyUI file"};
  const bool is_comfy = checkpoint.dialect() == io::Dialect::comfy;
  if (has_minimax_config(checkpoint)) {
    if (!is_comfy || !checkpoint.is_single_file())
      return {QkvOrder::interleaved, "config.json names MiniMaxH3DiTModel"};
    return {std::nullopt, "it is quantised as ComfyUI's files are, but lies beside MiniMax's own config.json"};
  }
  if (is_comfy) return {QkvOrder::banded, "ComfyUI's quantisation markers"};
  if (!checkpoint.is_single_file()) return {std::nullopt, "the folder has no config.json of MiniMax's"};
  if (has_both_ends(checkpoint)) return {QkvOrder::banded, "a whole model in one file is usually ComfyUI's", true};
  return {std::nullopt, "it holds only part of a model"};
}

}  // namespace

QkvVerdict judge_qkv_order(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen) {
  const QkvVerdict declared = declared_order(checkpoint);
  const QkvVerdict measured = order_in_weights(checkpoint);
  const bool is_declared = declared.order && !declared.is_assumed;
  QkvVerdict found = measured.order ? measured : declared;
  if (chosen) {
    const bool overrules = found.order && !found.is_assumed && found.order != chosen;
    return {chosen,
            overrules ? cat("set by --qkv-order, against the evidence for ", name_of(*found.order), ": ", found.reason)
                      : "set by --qkv-order"};
  }
  if (is_declared && measured.order) {
    require(declared.order == measured.order, checkpoint.path(), ": the order of the QKV rows should be ",
            name_of(*declared.order), " (", declared.reason, "), but ", measured.reason, " show it to be ",
            name_of(*measured.order), ". ", kAdvice);
    found.reason = cat(declared.reason, ", and ", measured.reason, " agree");
  }
  if (found.is_assumed) {
    found.reason = cat("assumed: ", found.reason,
                       ", and the weights do not tell; for MiniMax's shards joined, pass --qkv-order interleaved");
  }
  return found;
}

QkvOrder require_qkv_order(const io::Checkpoint& checkpoint, const QkvVerdict& verdict) {
  if (verdict.order) return *verdict.order;
  fail(checkpoint.path(), ": the order of the QKV rows is in doubt, as ", verdict.reason,
       ", and the weights do not tell. ", kAdvice);
}

void declare_banded(io::Metadata& metadata, bool is_assumed) {
  metadata[kHeaderKey] = is_assumed ? kAssumedBanded : name_of(QkvOrder::banded);
}

bool has_minimax_config(const io::Checkpoint& checkpoint) {
  const Json& class_name = checkpoint.config()["_class_name"];
  return class_name.is_string() && class_name.string() == "MiniMaxH3DiTModel";
}

bool has_both_ends(const io::Checkpoint& checkpoint) {
  return any_ends_with(checkpoint.layers(), "video_patch_proj") &&
         any_ends_with(checkpoint.layers(), "final_layer.video_out");
}

int64_t qkv_head_rows(const io::Checkpoint& checkpoint, std::string_view layer) {
  constexpr std::string_view kFused = "qkv_proj";
  if (!layer.ends_with(kFused)) return 0;
  const std::string norm = cat(layer.substr(0, layer.size() - kFused.size()), "q_norm.weight");
  const int64_t head_rows = checkpoint.has(norm) ? element_count(checkpoint.shape(norm)) : 0;
  return head_rows > 0 && checkpoint.info(layer).rows % (3 * head_rows) == 0 ? head_rows : 0;
}

}  // namespace halfbyte::models::h3
