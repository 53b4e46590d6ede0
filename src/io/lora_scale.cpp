#include "io/lora_scale.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::io {
namespace {

bool has_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return text.find(word) != std::string_view::npos; });
}

/// The entry that says that the scale is already in the factors. Some converters say so only in words, such as
/// "qkv fused; alpha folded into lora_B".
std::optional<LoraSetting> find_baked(const LoraSettings& settings) {
  if (auto baked = settings.find({"baked_scale"}); baked && baked->is_set()) return baked;
  for (const LoraSetting& prose : settings.find_all({"conversion", "application", "training_scale"})) {
    const std::string text = prose.text();
    for (size_t begin = 0; begin < text.size();) {
      const size_t end = std::min(text.find(';', begin), text.size());
      const std::string clause = cat(" ", text.substr(begin, end - begin));
      if (has_any(clause, {" baked", " folded", " pre-scaled"}) && has_any(clause, {"alpha", "scale"}) &&
          !has_any(clause, {" not ", " no ", " never "}))
        return prose;
      begin = end + 1;
    }
  }
  return {};
}

double own_alpha(const LoraFile& lora, const LoraModule& module) {
  const double alpha = module.alpha.floats()[0];
  require(std::isfinite(alpha), lora.path, ": ", module.name, ".alpha holds NaN or infinity");
  return alpha;
}

void set_scale(LoraModule& module, double alpha, int64_t rank, bool is_rslora, std::string_view source) {
  const auto divisor = static_cast<double>(rank);
  module.scale = alpha / (is_rslora ? std::sqrt(divisor) : divisor);
  module.scale_source = cat("alpha ", alpha, rank == module.rank() ? "" : cat(" over the declared rank ", rank),
                            " from ", source, is_rslora ? ", rsLoRA" : "");
}

}  // namespace

LoraScales::LoraScales(const LoraFile& lora, std::optional<double> chosen)
    : lora_(lora), chosen_(chosen), baked_(find_baked(lora.settings)), mlx_(lora.settings.find({"lora_parameters"})) {
  require(std::isfinite(chosen.value_or(0)), "a LoRA's alpha must be finite");
  for (const LoraModule& module : lora.modules) has_alpha_tensors_ |= static_cast<bool>(module.alpha);
  const Setting type = lora.settings.find({"peft_type"});
  is_peft_lokr_ = type && type->text().ends_with("lokr");
  // SimpleTuner trains with LyCORIS's multiplier, which the saved factors do not include.
  const Setting multiplier = lora.settings.find({"multiplier"});
  if (multiplier && multiplier->source == "lycoris_config" && multiplier->number() != 1) multiplier_ = multiplier;
}

const LoraScales::Declared& LoraScales::declared_for(const LoraModule& module) {
  const size_t dot = module.name.find('.');
  const std::string component = dot == std::string::npos ? "" : module.name.substr(0, dot);
  const auto [entry, is_new] = components_.try_emplace(component);
  Declared& declared = entry->second;
  if (!is_new) return declared;
  const LoraSettings& settings = lora_.settings;
  const Setting rslora = settings.find({"use_rslora", "rs_lora"}, component);
  declared = {settings.find_all({"lora_alpha", "alpha", "network_alpha"}, component),
              settings.find({"r", "lora_rank", "rank", "network_dim"}, component),
              settings.find({"alpha_pattern"}, component), settings.find({"rank_pattern"}, component),
              rslora && rslora->boolean()};
  for (Setting* patterns : {&declared.alpha_pattern, &declared.rank_pattern}) {
    if (*patterns && !(*patterns)->is_set()) patterns->reset();
    if (*patterns && (*patterns)->value.is_string())
      (*patterns)->value = Json::parse((*patterns)->value.string(), cat(lora_.path, ": ", (*patterns)->key));
  }
  return declared;
}

LoraScales::Setting LoraScales::match(const Setting& patterns, const LoraModule& module) {
  if (!patterns) return {};
  std::string_view inner = module.name;
  for (const std::string_view prefix : {"transformer.", "transformer_ref.", "base_model.model."}) {
    if (inner.starts_with(prefix)) inner.remove_prefix(prefix.size());
  }
  for (const auto& [pattern, value] : patterns->value.object()) {
    if (patterns_.matches(pattern, std::string(inner), patterns->value.where()))
      return LoraSetting{patterns->path, patterns->source, patterns->key, value};
  }
  return {};
}

LoraScales::Setting LoraScales::alpha_of(const LoraModule& module) {
  const Declared& declared = declared_for(module);
  if (Setting own = match(declared.alpha_pattern, module)) return own;
  if (!declared.alphas.empty()) {
    const LoraSetting& first = declared.alphas[0];
    // As in diffusers: beside .alpha tensors, the header's alpha only records how the file was trained.
    if (has_alpha_tensors_ && first.source == kHeaderSource) return {};
    for (const LoraSetting& other : declared.alphas) {
      if (other.number() != first.number())
        other.refuse(cat("but also ", first.key, " ", first.number(), "; give the alpha yourself"));
    }
    return first;
  }
  // musubi-tuner's converter renames the factors to lora_A and lora_B, multiplies alpha in and keeps the header.
  const bool is_kohyas = module.name.starts_with("lora_") || module.name.starts_with("lycoris_");
  const Setting kohyas = is_kohyas && !has_alpha_tensors_ ? lora_.settings.find({"ss_network_alpha"}) : Setting();
  return kohyas && kohyas->as_number() ? kohyas : Setting();
}

LoraScales::Setting LoraScales::rank_of(const LoraModule& module) {
  const Declared& declared = declared_for(module);
  if (Setting own = match(declared.rank_pattern, module)) return own;
  const Setting rank = declared.rank ? declared.rank : lora_.settings.find({"ss_network_dim"});
  // Resized files say "Dynamic".
  return rank && rank->as_number() ? rank : Setting();
}

// LyCORIS stores alpha * sqrt(rank) for its rsLoRA, and so does a careful converter of PEFT's. Others copy PEFT's
// alpha.
void LoraScales::apply_own(LoraModule& module) {
  const double alpha = own_alpha(lora_, module);
  const Setting rslora = lora_.settings.find({"use_rslora"}, module.name);
  bool is_rslora = rslora && rslora->boolean() && module.reshape.empty();
  if (const Setting trained = is_rslora ? alpha_of(module) : Setting(); trained && trained->number() != alpha) {
    // The tensor may be BF16, which has 8 bits.
    const double converted = trained->number() * std::sqrt(static_cast<double>(module.rank()));
    if (std::abs(alpha - converted) > std::abs(converted) / 256) {
      rslora->refuse(cat("but ", module.name, ".alpha is ", alpha, ", neither its ", trained->key, " of ",
                         trained->number(), " nor that times sqrt(rank); give the alpha yourself"));
    }
    is_rslora = false;
  }
  set_scale(module, alpha, module.rank(), is_rslora, "the .alpha tensors");
}

void LoraScales::apply_declared(LoraModule& module, const LoraSetting& alpha) {
  const Setting declared = rank_of(module);
  const int64_t rank = declared ? declared->count() : module.rank();
  const bool is_rslora = declared_for(module).is_rslora;
  // Fusing q, k and v triples the rank and keeps the scale, and alpha = rank is how a file says "no scaling". Any
  // other difference could mean alpha over either rank.
  const bool is_fused = module.rank() == 3 * rank && module.name.ends_with("qkv_proj");
  const bool is_unscaled = alpha.number() == static_cast<double>(rank) && !is_rslora;
  const bool is_full_lokr = module.rank() == 0;
  if (declared && rank != module.rank() && !is_fused && !is_unscaled && !is_full_lokr) {
    declared->refuse(cat("but ", module.name, " has rank ", module.rank(), ", so its scale could be ", alpha.number(),
                         " over either. Give the alpha yourself, or add a rank_pattern"));
  }
  if (rank == 0) alpha.refuse("but no rank to divide it by");
  set_scale(module, alpha.number(), rank, is_rslora, alpha.source);
}

// LyCORIS sets alpha to its nominal rank r here, and other trainers store a placeholder. Its rsLoRA divides by sqrt(r)
// all the same, and stores r^1.5.
void LoraScales::apply_to_full_lokr(LoraModule& module) const {
  const Setting rslora = lora_.settings.find({"rs_lora"});
  const bool is_rslora = module.alpha && rslora && rslora->boolean();
  module.scale = is_rslora ? std::cbrt(own_alpha(lora_, module)) : 1;
  module.scale_source = is_rslora ? "full factors, rsLoRA" : "full factors, which take no alpha";
}

void LoraScales::apply(LoraModule& module) {
  // A widened weight is stored as it is to be added, whatever the alpha of the LoRA around it.
  const bool is_lora = module.reshape.empty();
  if (module.rank() == 0 && !is_peft_lokr_) {
    apply_to_full_lokr(module);
  } else if (chosen_ && is_lora) {
    const Setting declared = module.rank() == 0 ? rank_of(module) : Setting();
    require(declared || module.rank() > 0, lora_.path, ": ", module.name, " has no rank to divide alpha by");
    set_scale(module, *chosen_, declared ? declared->count() : module.rank(), declared_for(module).is_rslora,
              "the override");
  } else if (module.alpha && module.rank() > 0) {
    apply_own(module);
  } else if (baked_) {
    module.scale_source = cat("already in the factors, by ", baked_->key, " in ", baked_->source);
  } else if (mlx_) {
    module.scale = mlx_->value.at("scale").number();
    module.scale_source = cat("lora_parameters in ", mlx_->source);
  } else if (const Setting alpha = is_lora ? alpha_of(module) : Setting()) {
    apply_declared(module, *alpha);
  } else {
    module.scale_source = "no alpha given, so alpha = rank";
  }
  if (module.is_lokr()) module.scale_source.insert(0, "LoKr, ");
  if (!multiplier_) return;
  module.scale *= multiplier_->number();
  module.scale_source += cat(", times the multiplier in ", multiplier_->source);
}

}  // namespace halfbyte::io
