// A model family: all that the runtime and the jobs know of one architecture. A new one is a folder under models/
// that defines `Family family()`, and its name in registry.cpp.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/arrangement.h"
#include "models/defaults.h"
#include "models/language_model.h"
#include "models/layer_runner.h"
#include "nn/loader.h"

namespace halfbyte::models {

/// A checkpoint for `synth` to fill with random weights.
struct SynthModel {
  io::Dialect dialect = io::Dialect::modelopt;
  Json config{};  ///< with one the output is a folder; without, a single file
  nn::TensorTable tensors{};

  /// In place of the above, a pipeline is a folder of models and text files, each with its relative path.
  std::vector<SynthModel> parts{};
  std::string path{};
  std::map<std::string, std::string> text_files{};
};

struct PresetOptions {
  int64_t layers = 0;
  int64_t experts = 0;
  Format format = Format::nvfp4;  ///< of the projections
  uint64_t seed = 0;
};

/// A released model's names and sizes.
struct Preset {
  std::string_view name;
  int64_t layers;  ///< the default, as is `experts`
  std::function<SynthModel(const PresetOptions&)> describe;
  int64_t experts = 0;
};

/// Two projections of one input whose outputs meet in attention's scores: query . (gains * key), head by head.
struct ScoreLayers {
  std::string queries;  ///< as stored, like `keys`
  std::string keys;
  int64_t head_dim;
  int64_t query_pitch;         ///< stored rows from one query head to the next
  std::vector<float> gains{};  ///< [head_dim]
};

struct Family {
  enum class Kind : uint8_t { language, video };

  std::string_view name;
  Kind kind = Kind::language;
  /// A checkpoint is this family's if its config.json has one of these as `model_type`, or if `recognises` says so.
  std::vector<std::string_view> model_types{};
  bool (*recognises)(const io::Checkpoint&) = nullptr;
  Defaults defaults = kLanguageDefaults;
  /// Those that it takes among the options that not every family does, such as "lora" and "fp8_cache".
  std::vector<std::string_view> options{};

  /// All that the whole model reads, with the names that this checkpoint gives them. Throws for a variant that cannot
  /// run. The tensors of block N have "layers.N." or "blocks.N." in their `name`.
  nn::TensorTable (*tensors)(const io::Checkpoint&) = nullptr;
  std::vector<Preset> presets{};
  /// Builds a language model from a loader of that table.
  std::unique_ptr<LanguageModel> (*load)(const nn::Loader&, const ModelPart&) = nullptr;
  StageTable stages{};

  // The rest is optional.

  /// For `check` and `diff`: a runner that adds a graph, top-k rules or limits to what `DecoderRunner` does.
  std::unique_ptr<LayerRunner> (*open_layers)(const LayerRequest&) = nullptr;

  /// For the PyTorch bridge, if the files may differ from transformers' or diffusers' model in more than a prefix:
  /// the tensors under the framework's names and in its order of rows. An empty shape is left to the framework.
  nn::TensorTable (*framework_tensors)(const io::Checkpoint&, std::optional<io::QkvOrder>) = nullptr;
  /// The arguments of the framework's model class, if the checkpoint need not have a config.json.
  Json (*framework_config)(const io::Checkpoint&) = nullptr;
  /// Lets `convert` rename tensors and reorder rows for the dialect that the user asked for, if any. It sees every
  /// source, since a part of a pipeline belongs to no family, and returns false for one that is not its own.
  bool (*arrange)(const io::Checkpoint&, std::optional<io::Dialect>, std::optional<io::QkvOrder>,
                  io::ArrangedPlan&) = nullptr;
  /// Lets `convert --calibrate` move the errors of a layer's queries to where its keys do not look, and the reverse.
  std::optional<ScoreLayers> (*score_layers)(const nn::Loader&, int64_t layer) = nullptr;

  bool takes(std::string_view option) const;
};

std::span<const Family> families();
/// Null if no family recognises the checkpoint.
const Family* find_family(const io::Checkpoint& checkpoint);
/// Throws instead, naming what was found and what is supported.
const Family& family_of(const io::Checkpoint& checkpoint);
/// Also throws for a family of another kind.
const Family& language_family_of(const io::Checkpoint& checkpoint);
/// Throws if `option` is one that some families take, but not the checkpoint's.
void require_option(const io::Checkpoint& checkpoint, std::string_view option);

/// Its family's, but w4a8 on every device for a ParoQuant checkpoint, which was made for it.
Defaults defaults_for(const io::Checkpoint& checkpoint);

/// The whole model on the context's device. A tensor that is missing, misshapen or left over is an error.
std::unique_ptr<LanguageModel> load_language_model(Context& ctx, const io::Checkpoint& checkpoint,
                                                   const nn::LoaderOptions& options = {});
/// Part of it, for which the loader's table and the checkpoint need no more than that part's own tensors.
std::unique_ptr<LanguageModel> load_language_model(const nn::Loader& loader, const ModelPart& part);
/// What a checkpoint holds that may lack some of its shards.
ModelPart stored_part(const io::Checkpoint& checkpoint);

/// What each stored layer is for: from the family's table where that has the layer, and else from its name.
class LayerRoles {
 public:
  explicit LayerRoles(const io::Checkpoint& checkpoint);

  /// These are as in `role_by_name` and `TensorSpec::group`.
  std::optional<nn::TensorRole> role(std::string_view layer) const;
  std::string group(std::string_view layer) const;
  /// Null for a layer that the family's model does not read.
  const nn::TensorSpec* spec(std::string_view layer) const;

 private:
  std::map<std::string, nn::TensorSpec, std::less<>> by_stored_name_;
};

}  // namespace halfbyte::models
