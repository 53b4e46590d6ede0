#include "jobs/convert/plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "io/layer_reader.h"
#include "io/rotations.h"
#include "io/side_files.h"
#include "io/survey.h"
#include "models/naming.h"

namespace halfbyte::jobs {
namespace {

using io::Dialect;
using io::SourceLayer;
using io::StoredLayer;
using nn::TensorRole;

class Planner {
 public:
  Planner(const io::Checkpoint& source, const ConvertOptions& options, ThreadPool& threads)
      : source_(source), options_(options), threads_(threads), format_(options.format), plan_(source) {
    bool is_quantised = false;
    for (const std::string& name : source.layers()) {
      has_blocks_ |= role_of(name) == TensorRole::projection;
    }
    for (const std::string& name : source.names()) has_blocks_ |= is_expert_stack(name);
    for (const std::string& name : source.layers()) {
      if (source.info(name).format == Format::dense) continue;
      is_quantised = true;
      bulk_is_quantised_ |= is_bulk(name);
    }
    if (!format_ && !is_quantised) format_ = Format::nvfp4;
  }

  ConvertPlan plan(const std::string& output) {
    check_rotation_options();
    check_calibration();
    if (!options_.rotations.empty()) plan_.borrowed = std::make_shared<BorrowedRotations>(options_.rotations);
    plan_.notes = source_.notes();
    choose_container(output);
    arrange();
    for (const auto& [name, layer] : plan_.arrangement->layers()) plan_layer(layer);
    plan_head();
    note_unshared_scales();
    for (const std::string& name : source_.names()) {
      if (!planned_.contains(name)) plan_other(name);
    }
    for (const auto& [name, tensor] : plan_.new_tensors)
      plan_.output.tensors.push_back(io::TensorEntry::of(name, tensor.dtype(), tensor.shape()));
    require(format_ == Format::dense || !plan_.layers.empty(), source_.path(), " has no layer that can become ",
            name_of(extra_format()), ": that takes a matrix named *.weight whose rows are whole blocks");
    require(!plan_.layers.empty() || !plan_.copies.empty(), source_.path(), " holds no weights");
    require(!plan_.borrowed || std::ranges::any_of(plan_.layers, &LayerStep::gains_rotation), options_.rotations,
            " has a rotation for no layer of ", source_.path(), "; it was made from another model");
    const auto gains = [](const LayerStep& step) { return step.is_solved() || step.gains_input_scale(); };
    require(!options_.calibrates() || std::ranges::any_of(plan_.layers, gains), source_.path(),
            " has nothing to calibrate: its layers keep their values in this conversion, or are stacks of experts, "
            "which are rounded plainly. Start from an unquantised model, or leave out --calibrate");
    if (plan_.output.layers.empty()) plan_.output.dialect = Dialect::plain;
    for (const auto& [what, names] : remarks_)
      plan_.notes.push_back(cat(names.size(), " ", what, ", such as ", names[0]));
    return std::move(plan_);
  }

 private:
  void check_rotation_options() const {
    HB_ASSERT(!options_.rotated || format_ == Format::mxfp4);
    require(options_.rotated || !options_.asks_for_new_rotations(), "--rotations and --steps are for --to paro-mxfp4");
    require(options_.rotations.empty() || (!options_.learns_on_text_alone() && !options_.steps),
            "--rotations borrows what --calibration and --steps would learn; give one or the other");
    require(!options_.rotated || !options_.dialect,
            "--to paro-mxfp4 is a dialect of its own, so it takes no --dialect");
    if (source_.dialect() == Dialect::paroquant && options_.dialect && !format_) {
      fail(source_.path(), " has ParoQuant's rotations, which the ", name_of(*options_.dialect), " dialect lacks, so ",
           "its codes cannot be kept. Add --to mxfp4 or --to nvfp4 to fold them into the weights and quantise again");
    }
  }

  void check_calibration() const {
    require(options_.calibrates() || options_.calibration.prompt.empty(),
            "a video model learns its rotations on a prompt only with --calibrate");
    if (!options_.calibrates()) return;
    require(format_ != Format::dense, "--to bf16 rounds nothing to 4 bits, so there is nothing to calibrate");
    try {
      models::family_of(source_).tensors(source_);
    } catch (const Error& error) {
      fail("calibration runs the model, but ", error.what(), ". It still converts without calibration");
    }
  }

  /// True for the projections that the model runs, at the sizes that they are stored in.
  bool is_calibrated(const SourceLayer& layer) const {
    return options_.calibrates() && std::ranges::all_of(layer.parts(), [&](const StoredLayer* part) {
             const nn::TensorSpec* spec = plan_.roles.spec(part->name);
             return spec != nullptr && spec->role == TensorRole::projection && part->info.experts == 0 &&
                    spec->shape == Shape{part->info.rows, part->info.cols};
           });
  }

  bool gains_input_scale(const SourceLayer& layer, Format format) const {
    return format == Format::nvfp4 && options_.stores_input_scales && is_calibrated(layer);
  }

  std::optional<TensorRole> role_of(const std::string& layer) const { return plan_.roles.role(layer); }

  bool is_bulk(const std::string& layer) const {
    return has_blocks_ ? role_of(layer) == TensorRole::projection : !role_of(layer);
  }

  /// True for the weights of a block's experts that are no layer, as they have no `.weight` or an axis too many.
  bool is_expert_stack(const std::string& tensor) const {
    const auto has = [&](std::string_view word) { return tensor.find(word) != std::string::npos; };
    return (has("expert") || has("moe") || has("switch_mlp")) && !tensor.ends_with("bias") &&
           io::is_wide_float(source_.entry(tensor)) && squeezed(source_.shape(tensor)).size() >= 2 &&
           role_of(tensor) == TensorRole::projection && !source_.has_layer(tensor.substr(0, tensor.rfind('.')));
  }

  bool has_format(Format format) const {
    return std::ranges::any_of(source_.layers(),
                               [&](const std::string& name) { return source_.info(name).format == format; });
  }

  /// True if all that is to be quantised is MXFP4 in stacks with biases, for which transformers reads just one dialect.
  bool fits_gpt_oss_dialect() const {
    if (options_.quantize_head || options_.quantize_embedding || source_.config().is_null()) return false;
    bool has_stacks = false;
    for (const std::string& name : source_.layers()) {
      const StoredLayer& layer = source_.stored(name);
      const Format format = wanted_format(layer).value_or(layer.info.format);
      if (format == Format::dense) continue;
      if (format != Format::mxfp4 || layer.info.experts == 0 || !layer.info.has_bias) return false;
      has_stacks = true;
    }
    return has_stacks;
  }

  Dialect default_dialect() const {
    const Dialect own = source_.dialect();
    const bool has_mxfp4 = format_ ? format_ == Format::mxfp4 : has_format(Format::mxfp4);
    if (options_.rotated || (own == Dialect::paroquant && !format_)) return Dialect::paroquant;
    if (plan_.output.single_file) return Dialect::comfy;
    if (fits_gpt_oss_dialect()) return Dialect::gpt_oss;
    if (own == Dialect::modelopt || own == Dialect::compressed_tensors || own == Dialect::quark) return own;
    if (own == Dialect::comfy || source_.config().is_null()) return has_mxfp4 ? Dialect::modelopt : Dialect::comfy;
    return Dialect::compressed_tensors;
  }

  void choose_container(const std::string& output) {
    io::CheckpointPlan& out = plan_.output;
    out.single_file = output.ends_with(".safetensors");
    out.dialect = format_ == Format::dense ? Dialect::plain : options_.dialect.value_or(default_dialect());
    require(!out.single_file || out.dialect == Dialect::comfy || out.dialect == Dialect::plain, "the ",
            name_of(out.dialect), " dialect needs a config beside its weights; name a folder, not ", output);
    require(out.dialect != Dialect::comfy || (format_ ? format_ != Format::mxfp4 : !has_format(Format::mxfp4)),
            "the comfy dialect has no MXFP4. Use --to nvfp4, which keeps MXFP4's values, or another --dialect");
    require(format_ != Format::dense || (!options_.quantize_head && !options_.quantize_embedding),
            "--to bf16 quantises nothing, so it cannot quantise the head or the embedding");
    if (!source_.config().is_null()) out.config = Json::read_file(source_.folder() + "/config.json");
    out.shard_bytes = options_.shard_bytes;
    out.metadata = source_.metadata();
    for (const char* key : {"_quantization_metadata", "quantization_config"}) out.metadata.erase(key);
    out.metadata["format"] = "pt";
    out.stem = io::weights_stem(source_.files());
    if (!out.single_file) plan_.side_files = io::side_files(source_.files());
  }

  void arrange() {
    plan_.arrangement = std::make_unique<io::Arrangement>(source_);
    const auto order = options_.qkv_order ? std::optional(io::parse_qkv_order(*options_.qkv_order)) : std::nullopt;
    const bool is_arranged = std::ranges::any_of(models::families(), [&](const models::Family& family) {
      return family.arrange != nullptr && family.arrange(source_, options_.dialect, order, plan_);
    });
    if (const Json& type = source_.config()["_class_name"];
        !is_arranged && plan_.output.dialect == Dialect::comfy && type.is_string())
      plan_.notes.push_back(cat("the tensors keep the names of ", type.string(), ", which ComfyUI may not know"));
    if (models::has_mlx_norms(source_))
      plan_.notes.emplace_back("the norms and filters stay in MLX's form, which transformers and vLLM do not read");
    if (!format_ || format_ == Format::dense || bulk_is_quantised_) return;
    for (const std::string& name : source_.names()) {
      if (!name.ends_with("experts.down_proj") || role_of(name) != TensorRole::projection) continue;
      const std::string experts = name.substr(0, name.rfind('.'));
      if (plan_.arrangement->split_experts(experts, io::block_cols_of(*format_)))
        remark("stack(s) of experts were split into a gate_proj, up_proj and down_proj for each expert", experts);
    }
  }

  Format extra_format() const {
    return format_.value_or(has_format(Format::mxfp4) && !has_format(Format::nvfp4) ? Format::mxfp4 : Format::nvfp4);
  }

  // Nothing means that the layer stays as it is.
  std::optional<Format> wanted_format(const StoredLayer& layer) const {
    const std::optional<TensorRole> role = role_of(layer.name);
    const bool is_head = role == TensorRole::head;
    if ((is_head && (options_.quantize_head || (options_.quantize_embedding && is_tied()))) ||
        (role == TensorRole::embedding && options_.quantize_embedding)) {
      return extra_format();
    }

    // Whoever quantised a model chose to leave its dense layers dense.
    if (layer.info.format == Format::dense) return is_bulk(layer.name) && !bulk_is_quantised_ ? format_ : std::nullopt;
    return is_bulk(layer.name) || is_fp4(layer.info.format) || format_ == Format::dense ? format_ : std::nullopt;
  }

  bool is_tied() const {
    const Json& config = source_.config();
    return config["tie_word_embeddings"].boolean_or(config["text_config"]["tie_word_embeddings"].boolean_or(false));
  }

  bool has_input_scales(const SourceLayer& layer) const {
    for (const StoredLayer* part : layer.parts()) {
      for (int64_t expert = 0; expert < layer.matrices(); ++expert) {
        if (io::LayerReader(source_.files(), *part, expert, threads_).input_scale() == 0) return false;
      }
    }
    return true;
  }

  std::set<float> global_scales(const SourceLayer& layer, int64_t expert) const {
    std::set<float> scales;
    for (const StoredLayer* part : layer.parts()) {
      const io::LayerReader reader(source_.files(), *part, expert, threads_);
      scales.insert(reader.part_scales().begin(), reader.part_scales().end());
    }
    return scales.empty() ? std::set{1.0F} : scales;
  }

  std::optional<StoredLayer> kept(const SourceLayer& layer, const std::string& name) const {
    StoredLayer target{.name = name,
                       .info = layer.info,
                       .code_dtype = layer.code_dtype,
                       .block_rows = layer.block_rows,
                       .block_cols = layer.block_cols,
                       .part_rows = layer.part_rows};
    if (is_packed_int(layer.info.format)) {
      target.info.format = Format::int8;
      target.code_dtype = DType::i8;
      target.block_cols = 0;
    }
    const bool drops_input_scale = layer.info.format == Format::nvfp4 && !options_.stores_input_scales;
    target.info.has_input_scale = (has_input_scales(layer) && !drops_input_scale) ||
                                  (gains_input_scale(layer, layer.info.format) && !layer.info.has_pre_quant_scale);
    bool one_scale = true;
    for (int64_t expert = 0; expert < layer.matrices(); ++expert) one_scale &= global_scales(layer, expert).size() == 1;
    if (one_scale) {
      target.part_rows.clear();
    } else if (layer.info.format != Format::nvfp4) {
      target.part_rows.assign(static_cast<size_t>(layer.info.rows), 1);
    }
    return io::plan_layer(plan_.output.dialect, target);
  }

  std::optional<StoredLayer> quantised(const SourceLayer& layer, const std::string& name, Format format) const {
    StoredLayer target{.name = name, .info = layer.info};
    target.info.format = format;
    target.info.rotation_group = target.info.rotation_rounds = 0;
    target.info.has_input_scale = gains_input_scale(layer, format);
    if (is_calibrated(layer)) target.info.has_pre_quant_scale = false;
    if (auto planned = io::plan_layer(plan_.output.dialect, target)) return planned;
    target.info.has_pre_quant_scale = false;
    return io::plan_layer(plan_.output.dialect, target);
  }

  static StoredLayer dense(const StoredLayer& layer, const std::string& name, DType dtype) {
    StoredLayer target{.name = name,
                       .info = {.rows = layer.info.rows, .cols = layer.info.cols, .experts = layer.info.experts},
                       .codes = name + ".weight",
                       .bias = layer.info.has_bias ? name + ".bias" : "",
                       .code_dtype = dtype,
                       .stored_rows = layer.info.rows,
                       .stored_cols = layer.info.cols};
    // transformers has gpt-oss's dense stacks as bare parameters, with the inputs first.
    if (layer.info.experts > 0 && layer.info.has_bias &&
        (name.ends_with("experts.gate_up_proj") || name.ends_with("experts.down_proj"))) {
      target.codes = name;
      target.bias = name + "_bias";
      target.transposed = true;
    }
    return target;
  }

  [[noreturn]] void refuse_to_round(const StoredLayer& layer) const {
    const std::string_view dialect = name_of(plan_.output.dialect);
    source_.files().refuse(layer.codes, " cannot keep its codes in the ", dialect, " dialect, which ",
                           layer.info.has_pre_quant_scale ? "has no pre_quant_scale"
                                                          : "has one global scale for a matrix, where this has several",
                           ". Use --dialect modelopt, or convert --to bf16 and quantise that");
  }

  // Those of the rotation that the layer is to be given; 0 if it keeps its own or gets none.
  int64_t new_rotation_rounds(const StoredLayer& layer) {
    const io::LayerInfo& info = layer.info;
    const bool keeps_own = source_.dialect() == Dialect::paroquant && !options_.asks_for_new_rotations();
    if (!options_.rotated || keeps_own || !is_bulk(layer.name) || !wanted_format(layer)) return 0;
    const nn::TensorSpec* spec = plan_.roles.spec(layer.name);
    const bool is_stacked = info.experts > 0 || plan_.roles.spec(layer.codes) != nullptr;  // or split from a stack
    const char* obstacle = info.cols % kRotationGroup != 0 ? "their inputs are no multiple of 128"
                           : is_stacked                    ? "they are stacks of experts"
                           : spec != nullptr && !spec->takes_rotation
                               ? "they are routed or grouped, and could not run with one"
                               : nullptr;
    if (obstacle == nullptr) {
      const int64_t rounds = plan_.borrowed ? plan_.borrowed->rounds(layer.name, info.cols) : kMostRotationRounds;
      if (rounds > 0) return rounds;
      obstacle = "there is none to borrow";
    }
    remark(cat("layer(s) ", info.rotation_rounds > 0 ? "keep their own rotation" : "stay unrotated", " because ",
               obstacle),
           layer.name);
    return 0;
  }

  // The target of a layer that gains or loses a rotation, and so cannot keep its codes; nothing for any other.
  std::optional<StoredLayer> target_in_new_basis(const SourceLayer& layer) {
    const int64_t rounds = new_rotation_rounds(layer);
    if (rounds == 0 && (layer.info.rotation_rounds == 0 || plan_.output.dialect == Dialect::paroquant)) return {};
    if (rounds == 0) remark("layer(s) had their rotation folded into their weights", layer.name);
    if (format_ == Format::dense) return dense(layer, layer.name, DType::bf16);
    if (is_fp4(layer.info.format))
      remark("layer(s) were quantised a second time, which adds a second error; the unquantised model gives less",
             layer.name);
    std::optional<StoredLayer> target = quantised(layer, layer.name, extra_format());
    HB_ASSERT(target.has_value());
    if (target) target->info.rotation_rounds = rounds;
    return target;
  }

  // Nothing means that its tensors are simply copied.
  std::optional<StoredLayer> target_for(const SourceLayer& layer, const std::string& name,
                                        std::optional<Format> wanted) {
    const Format own = layer.info.format;
    if (own == Format::dense && (!wanted || (wanted == own && layer.code_dtype == DType::bf16))) return std::nullopt;
    if (wanted == Format::dense) return dense(layer, name, DType::bf16);
    if (wanted && wanted != own) {
      if (auto target = quantised(layer, name, *wanted)) return target;
      remark(cat("layer(s) did not become ", name_of(*wanted), " because their rows are not whole blocks"), name);
      if (own == Format::dense) return std::nullopt;
    }
    if (auto target = kept(layer, name)) {
      if (is_packed_int(own)) remark(cat(name_of(own), " layer(s) were unpacked to int8, with the same values"), name);
      return target;
    }
    if (is_fp4(own) && layer.info.cols % layer.block_cols == 0) refuse_to_round(layer);
    remark(cat(name_of(own), " layer(s) became bf16 because the ", name_of(plan_.output.dialect),
               " dialect cannot hold them"),
           name);
    return dense(layer, name, DType::bf16);
  }

  void plan_layer(const SourceLayer& layer) {
    std::optional<StoredLayer> target = target_in_new_basis(layer);
    const bool changes_basis = target.has_value();
    if (!changes_basis) target = target_for(layer, layer.name, wanted_format(layer));
    if (!target && !layer.pieces.empty())
      target = dense(layer, layer.name, layer.code_dtype == DType::f64 ? DType::f32 : layer.code_dtype);
    if (!target) return;
    add_step({&layer, *target, layer.info.has_pre_quant_scale && target->pre_quant_scale.empty(), changes_basis,
              is_calibrated(layer) && target->pre_quant_scale.empty()});
    for (const std::string& tensor : layer.tensors()) planned_.insert(tensor);
  }

  // Beside a dense weight they are harmless, but a reader refuses a quantised layer that has them.
  void refuse_unknown_tensors(const StoredLayer& layer, const std::string& name) const {
    const std::vector<std::string> own = layer.tensors();
    for (const std::string& tensor : source_.files().names_under(name + ".")) {
      if (std::ranges::count(own, tensor) > 0 || io::may_lie_under_layer(tensor)) continue;
      source_.files().refuse(tensor, " lies under ", name, ", where a quantised layer has no place for it");
    }
  }

  // Likewise a bias that does not fit the rows, which a dense layer has if its matrix is stored transposed.
  void check_bias(const StoredLayer& layer) const {
    const Shape needed = layer.stacked({layer.info.rows});
    if (layer.bias.empty() || squeezed(source_.shape(layer.bias)) == squeezed(needed)) return;
    source_.files().refuse(layer.bias, " has the shape ", source_.shape(layer.bias), ", but ", layer.codes, " needs ",
                           needed,
                           ". A matrix that is stored as [inputs, outputs], as GPT-2's are, cannot be quantised");
  }

  void add_step(const LayerStep& step) {
    const StoredLayer& target = step.target;
    if (target.info.format == Format::dense) {
      Shape shape{target.info.rows, target.info.cols};
      if (target.transposed) std::swap(shape[0], shape[1]);
      plan_.output.tensors.push_back(io::TensorEntry::of(target.codes, target.code_dtype, target.stacked(shape)));
    } else {
      refuse_unknown_tensors(*step.source, target.name);
      check_bias(*step.source);
      plan_.output.layers.push_back(target);
    }
    if (!target.bias.empty()) add_copy(step.source->bias, target.bias);
    if (!target.pre_quant_scale.empty()) add_copy(step.source->pre_quant_scale, target.pre_quant_scale);
    if (target.info.rotation_rounds > 0) add_rotation(step);
    if (target.info.experts > 0 && !target.transposed && target.info.dialect != Dialect::comfy &&
        target.info.dialect != Dialect::gpt_oss) {
      remark("stack(s) of experts were written as [experts, rows, inputs], which only halfbyte reads in this dialect",
             target.name);
    }
    if (step.source->info.full_precision && target.info.format != Format::dense &&
        target.info.dialect != Dialect::comfy) {
      remark("layer(s) lost their full_precision_matrix_mult mark, which only the comfy dialect has", target.name);
    }
    if (step.source->info.has_input_scale && target.info.format != Format::dense && !target.info.has_input_scale) {
      remark("activation scale(s) were left out, being unset or made for another format", step.source->input_scale);
    }
    plan_.layers.push_back(step);
  }

  void add_rotation(const LayerStep& step) {
    const StoredLayer& target = step.target;
    if (step.gains_rotation()) {
      io::plan_rotation(target.name, target.info.rotation_rounds, target.info.cols, plan_.output.tensors);
      return;
    }
    const std::vector<std::string> from = io::rotation_tensors(step.source->stored->name);
    const std::vector<std::string> to = io::rotation_tensors(target.name);
    for (size_t i = 0; i < from.size(); ++i) add_copy(from[i], to[i]);
  }

  // Other runtimes cannot quantise a tied head, so it gets a matrix of its own, made from the embedding.
  void plan_head() {
    const std::map<std::string, SourceLayer>& layers = plan_.arrangement->layers();
    const auto find = [&](TensorRole role) {
      return std::ranges::find_if(layers, [&](const auto& layer) { return role_of(layer.first) == role; });
    };
    const auto embedding = find(TensorRole::embedding);
    const bool has_embedding = embedding != layers.end();
    require(has_embedding || !options_.quantize_embedding, source_.path(), " has no token embedding to quantise");
    if (!options_.quantize_head || (options_.quantize_embedding && is_tied())) return;
    if (find(TensorRole::head) == layers.end()) {
      require(has_embedding, source_.path(), " has no head to quantise");
      const SourceLayer& table = embedding->second;
      require(table.info.rotation_rounds == 0, source_.files().where(table.codes),
              " has a rotation, which only a linear layer can take");
      const std::optional<StoredLayer> target = target_for(table, "lm_head", extra_format());
      if (!target) return;
      add_step({&table, *target});
    }
    Json& config = plan_.output.config;
    if (!config.is_null()) config.set("tie_word_embeddings", false);
    if (Json text = config["text_config"]; text.is_object()) {
      text.set("tie_word_embeddings", false);
      config.set("text_config", text);
    }
  }

  // Kept codes keep their scales, but a runtime that joins layers may apply just one of them.
  void note_unshared_scales() {
    std::map<std::string, float> first_in_group;
    for (const LayerStep& step : plan_.layers) {
      if (!step.keeps_codes() || step.target.info.format != Format::nvfp4 || step.target.info.dialect == Dialect::comfy)
        continue;
      const float scale = *global_scales(*step.source, 0).begin();
      if (first_in_group.emplace(plan_.roles.group(step.target.name), scale).first->second != scale) {
        remark("layer(s) keep a global scale unlike those of the layers that vLLM joins them with", step.target.name);
      }
    }
  }

  void plan_other(const std::string& name) {
    if (io::is_calibration_record(name)) {
      remark("calibration record(s), such as an FP8 key and value cache needs, were left out", name);
    } else if (!io::is_file_marker(name)) {
      if (format_ != Format::dense && is_expert_stack(name)) {
        remark(bulk_is_quantised_ ? "stack(s) of experts stay dense, like every dense layer of a quantised model"
                                  : "stack(s) of experts stay dense: only gate_up_proj [E, 2M, H] with down_proj "
                                    "[E, H, M], in whole blocks and without biases, can be quantised",
               name);
      }
      add_copy(name, plan_.arrangement->name_in_output(name));
    }
  }

  void add_copy(const std::string& from, const std::string& to) {
    plan_.output.tensors.push_back(source_.entry(from));
    plan_.output.tensors.back().name = to;
    plan_.copies.push_back({from, to});
  }

  void remark(const std::string& what, const std::string& name) { remarks_[what].push_back(name); }

  const io::Checkpoint& source_;
  const ConvertOptions& options_;
  ThreadPool& threads_;
  std::optional<Format> format_;
  bool bulk_is_quantised_ = false;
  bool has_blocks_ = false;
  ConvertPlan plan_;
  std::set<std::string> planned_;
  std::map<std::string, std::vector<std::string>> remarks_;
};

}  // namespace

ConvertPlan plan_conversion(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options,
                            ThreadPool& threads) {
  return Planner(source, options, threads).plan(output);
}

}  // namespace halfbyte::jobs
