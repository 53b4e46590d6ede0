#include "models/family.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "models/naming.h"

namespace halfbyte::models {
namespace {

using nn::TensorRole;

/// The part of `table` whose tensors `has`: a layer if it has the first projection, and the head if it has all that
/// lies outside the layers.
ModelPart part_of(const nn::TensorTable& table, const std::function<bool(const nn::TensorSpec&)>& has) {
  ModelPart part{.has_head = true};
  int64_t last_seen = -1;
  bool is_tied = false;
  bool has_head_matrix = false;
  for (const nn::TensorSpec& spec : table) {
    if (const std::optional<int64_t> layer = block_of(spec.name)) {
      if (spec.role == TensorRole::projection && std::exchange(last_seen, *layer) != *layer && has(spec))
        part.layers.push_back(*layer);
    } else if (spec.role == TensorRole::embedding) {
      part.has_embedding = has(spec);
    } else if (spec.role == TensorRole::head) {
      is_tied = spec.tied;
      has_head_matrix = has(spec);
    } else {
      part.has_head &= has(spec);
    }
  }
  part.has_embedding |= is_tied && has_head_matrix;
  part.has_head &= has_head_matrix || (is_tied && part.has_embedding);
  return part;
}

ModelPart whole_of(const nn::TensorTable& table) {
  ModelPart whole = part_of(table, [](const nn::TensorSpec& /*spec*/) { return true; });
  whole.is_whole = true;
  return whole;
}

}  // namespace

bool Family::takes(std::string_view option) const { return std::ranges::count(options, option) > 0; }

// Tensors tell more surely than a config.json, which may be that of another model in the same folder.
const Family* find_family(const io::Checkpoint& checkpoint) {
  for (const Family& family : families()) {
    if (family.recognises != nullptr && family.recognises(checkpoint)) return &family;
  }
  const Json& type = checkpoint.config()["model_type"];
  for (const Family& family : families()) {
    if (type.is_string() && std::ranges::count(family.model_types, type.string()) > 0) return &family;
  }
  return nullptr;
}

const Family& family_of(const io::Checkpoint& checkpoint) {
  if (const Family* family = find_family(checkpoint)) return *family;
  std::string known;
  for (const Family& family : families()) {
    for (const std::string_view name : family.model_types.empty() ? std::vector{family.name} : family.model_types)
      known += cat(known.empty() ? "" : ", ", name);
  }
  const Json& config = checkpoint.config();
  require(!config.is_null(), checkpoint.path(), " has no config.json beside its weights, and its tensors are of no ",
          "family that can run without one. The families are ", known);
  const Json& type = config.at("model_type");
  fail(type.where(), " is '", type.string(), "', but the families that can run are ", known);
}

const Family& language_family_of(const io::Checkpoint& checkpoint) {
  const Family& family = family_of(checkpoint);
  require(family.kind == Family::Kind::language, checkpoint.path(), " is a video model (", family.name,
          "), but this job needs a language model");
  return family;
}

void require_option(const io::Checkpoint& checkpoint, std::string_view option) {
  const Family* own = find_family(checkpoint);
  if (own != nullptr && own->takes(option)) return;
  std::string takers;
  for (const Family& family : families()) {
    if (family.takes(option)) takers += cat(takers.empty() ? "" : ", ", family.name);
  }
  std::string flag(option);
  std::ranges::replace(flag, '_', '-');
  require(takers.empty(), checkpoint.path(), own == nullptr ? "" : cat(", of the family ", own->name, ","),
          " takes no --", flag, " (", option, "), which is for ", takers);
}

Defaults defaults_for(const io::Checkpoint& checkpoint) {
  Defaults usual = family_of(checkpoint).defaults;
  if (checkpoint.dialect() == io::Dialect::paroquant) usual.cpu.precision = usual.gpu.precision = Precision::w4a8;
  return usual;
}

std::unique_ptr<LanguageModel> load_language_model(Context& ctx, const io::Checkpoint& checkpoint,
                                                   const nn::LoaderOptions& options) {
  nn::TensorTable table = language_family_of(checkpoint).tensors(checkpoint);
  const ModelPart whole = whole_of(table);
  const int64_t tensors = std::ssize(table);
  const nn::Loader loader(ctx, checkpoint, std::move(table), options);
  std::unique_ptr<LanguageModel> model = load_language_model(loader, whole);
  loader.require_no_others(is_unused_by_text);
  if (options.loras != nullptr) options.loras->require_all_taken(checkpoint, ctx.threads());
  if (options.progress) options.progress(tensors, tensors);
  return model;
}

std::unique_ptr<LanguageModel> load_language_model(const nn::Loader& loader, const ModelPart& part) {
  std::unique_ptr<LanguageModel> model = language_family_of(loader.checkpoint()).load(loader, part);
  model->set_footprint(loader.footprint());
  loader.context().synchronize();
  loader.context().arena().trim();  // of the uploads' staging
  return model;
}

ModelPart stored_part(const io::Checkpoint& checkpoint) {
  return part_of(family_of(checkpoint).tensors(checkpoint),
                 [&](const nn::TensorSpec& spec) { return nn::is_stored(checkpoint, spec); });
}

LayerRoles::LayerRoles(const io::Checkpoint& checkpoint) {
  const Family* family = find_family(checkpoint);
  if (family == nullptr) return;
  try {
    for (const nn::TensorSpec& spec : family->tensors(checkpoint)) {
      if (spec.is_layer()) by_stored_name_.emplace(spec.stored_name(), spec);
    }
  } catch (const Error&) {
    return;  // a variant that cannot run can still be converted
  }
}

const nn::TensorSpec* LayerRoles::spec(std::string_view layer) const {
  const auto found = by_stored_name_.find(layer);
  return found == by_stored_name_.end() ? nullptr : &found->second;
}

std::optional<TensorRole> LayerRoles::role(std::string_view layer) const {
  const nn::TensorSpec* known = spec(layer);
  return known == nullptr ? role_by_name(layer) : known->role;
}

std::string LayerRoles::group(std::string_view layer) const {
  const nn::TensorSpec* known = spec(layer);
  return known == nullptr ? group_by_name(layer) : known->group_name();
}

}  // namespace halfbyte::models
