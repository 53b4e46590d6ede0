#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/thread_pool.h"
#include "formats/quant_matrix.h"
#include "io/dialect.h"
#include "io/safetensors.h"

namespace halfbyte::io {

class TensorFiles;
struct StoredLayer;

/// In an expected shape, an extent that may be anything.
constexpr int64_t kAny = -1;

/// What headers alone say about a linear layer or an embedding.
struct LayerInfo {
  Format format = Format::dense;
  Dialect dialect = Dialect::plain;  ///< of this layer's tensors; a file may mix several
  int64_t rows = 0;                  ///< ComfyUI's padding is counted, unless a bias shows the true number
  int64_t cols = 0;                  ///< ComfyUI's padding is counted, unless a `pre_quant_scale` shows the true number
  int64_t experts = 0;               ///< matrices in a stack; 0 for a lone matrix
  int64_t rotation_group = 0;
  int64_t rotation_rounds = 0;  ///< ParoQuant's krot; 0 without a `PairRotation`
  bool has_bias = false;
  bool has_pre_quant_scale = false;
  bool has_input_scale = false;
  bool full_precision = false;
  int64_t stored_bytes = 0;    ///< in the files
  int64_t resident_bytes = 0;  ///< once loaded, all experts together
};

/// Which matrix to load, and the size that the model expects of it.
struct LayerRequest {
  int64_t rows = kAny;
  int64_t cols = kAny;
  int64_t expert = kAny;  ///< required for a stack, and refused for a lone matrix
  /// Codes that are not FP4 come as views of the file, for a caller that copies them at once and then calls
  /// `Checkpoint::require_unchanged`.
  bool borrowed = false;
};

/// A model's files in any dialect. Copies share them, and threads may read together.
/// A layer is named by its prefix: "lm_head" for "lm_head.weight" and its scales.
class Checkpoint {
 public:
  /// `path` is a safetensors file, or a folder of them with or without an index; links are followed.
  /// Reads only headers, configs and markers, and refuses whatever they show to be wrong.
  explicit Checkpoint(const std::string& path, Layout layout = Layout::automatic, Shards shards = Shards::all);

  const std::string& path() const;
  /// Where the config and the tokenizer lie: `path`, or the folder of a single file.
  const std::string& folder() const;
  bool is_single_file() const;
  /// `config.json`, or null.
  const Json& config() const;
  /// The headers' `__metadata__`.
  const Metadata& metadata() const;
  Dialect dialect() const;
  /// Why the dialect and layout were taken to be what they are.
  const std::vector<std::string>& evidence() const;
  /// What is odd but harmless, such as a config that disagrees with the tensors.
  const std::vector<std::string>& notes() const;

  /// Every tensor, sorted.
  const std::vector<std::string>& names() const;
  bool has(std::string_view name) const;
  /// These throw if there is no such tensor.
  const TensorEntry& entry(std::string_view name) const;
  const Shape& shape(std::string_view name) const { return entry(name).shape; }
  /// A copy, as stored. Values are not checked.
  Tensor tensor(std::string_view name) const;
  Tensor tensor(std::string_view name, const Shape& expected) const;
  /// A floating-point tensor as a new f32 one. Refuses NaN and infinity.
  Tensor floats(std::string_view name, const Shape& expected) const;

  /// Every quantised layer and every two-dimensional floating-point `weight`, sorted.
  const std::vector<std::string>& layers() const;
  bool has_layer(std::string_view layer) const;
  const LayerInfo& info(std::string_view layer) const;
  /// The layer on the host, without padding. Refuses scales that are not finite. It owns its memory, and the
  /// file's pages are dropped. Throws if the files have changed since they were opened.
  LinearWeights linear(std::string_view layer, ThreadPool& threads, const LayerRequest& request = {}) const;
  /// Throws if a file of `layer` was written to or cut short since it was opened.
  void require_unchanged(std::string_view layer) const;

  /// Tensors that nothing has read yet, sorted. A layer's tensors count as read when any of its matrices is.
  std::vector<std::string> unused() const;
  /// Throws, naming them, if there are unused tensors that `may_ignore` does not excuse.
  void require_all_used(const std::function<bool(std::string_view name)>& may_ignore = {}) const;

  /// The layers beneath this one, for jobs that copy or check a checkpoint.
  const TensorFiles& files() const;
  const StoredLayer& stored(std::string_view layer) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace halfbyte::io
