#include "io/lora.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <tuple>

#include "core/error.h"
#include "io/layer_reader.h"
#include "io/limits.h"
#include "io/lora_parameters.h"
#include "io/lora_scale.h"
#include "io/lora_variants.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

/// The names under which PEFT, diffusers and mlx-lm save.
constexpr std::array kUsualFiles{"adapter_model.safetensors", "pytorch_lora_weights.safetensors",
                                 "adapters.safetensors"};

struct Draft : LoraModule {
  Tensor w1{};
  Tensor w2{};
  Tensor w2_a{};
  Tensor w2_b{};
  Tensor new_shape{};
};

struct Suffix {
  std::string_view text;
  Tensor Draft::*member;
};

/// Each may be followed by an adapter's name, and by ".weight".
constexpr auto kFactors = std::to_array<Suffix>({
    {".lora_A", &Draft::down},
    {".lora_B", &Draft::up},
    {".lora_a", &Draft::down},
    {".lora_b", &Draft::up},
    {".lora_down", &Draft::down},
    {".lora_up", &Draft::up},
    {".lora.down", &Draft::down},
    {".lora.up", &Draft::up},
    {".lora.A", &Draft::down},
    {".lora.B", &Draft::up},
    {"_lora.down", &Draft::down},
    {"_lora.up", &Draft::up},
    {".lora_linear_layer.down", &Draft::down},
    {".lora_linear_layer.up", &Draft::up},
    {".lokr_w1", &Draft::w1},
    {".lokr_w1_a", &Draft::outer_up},
    {".lokr_w1_b", &Draft::outer_down},
    {".lokr_w2", &Draft::w2},
    {".lokr_w2_a", &Draft::w2_a},
    {".lokr_w2_b", &Draft::w2_b},
});

constexpr auto kOthers = std::to_array<Suffix>({
    {".alpha", &Draft::alpha},
    {".lora_alpha", &Draft::alpha},
    {".diff", &Draft::diff},
    {".diff_b", &Draft::diff_b},
    {".w_norm", &Draft::diff},
    {".b_norm", &Draft::diff_b},
    {".lora_B.bias", &Draft::up_bias},
    {".lora_B.default.bias", &Draft::up_bias},
    {".set_weight", &Draft::set_weight},
    {".set_bias", &Draft::set_bias},
    {".reshape_weight", &Draft::new_shape},
});

/// Parts of keys that give away another method.
constexpr auto kOtherMethods = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".dora_scale", "a DoRA, which rescales the frozen weights"},
    {".lora_magnitude_vector", "a DoRA, which rescales the frozen weights"},
    {".hada_", "a LoHa, which multiplies two updates element by element"},
    {".oft_", "an OFT, which rotates the frozen weights"},
    {".lora_mid", "a LoCon, which adapts a convolution"},
    {".lokr_t2", "a LoKr of a convolution"},
    {".lora_embedding_", "a LoRA of the embedding, which is no linear layer"},
});

/// What torch.compile, activation checkpointing and FSDP put into a module's path, and kohya's spelling of the first.
constexpr std::array kWrappers{"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_orig_mod_"};
/// PEFT saves these for VeLoRA and MonteCLoRA, and reads them only in training.
constexpr std::array kForTraining{".lora_velora_embed", ".lora_monteclora_sampler."};

std::string without_wrappers(std::string name) {
  if (name.starts_with("module.")) name.erase(0, name.find('.') + 1);  // DistributedDataParallel's
  for (const std::string_view wrapper : kWrappers) {
    for (size_t at = 0; (at = name.find(wrapper)) != std::string::npos;) name.erase(at, wrapper.size());
  }
  return name;
}

struct Key {
  std::string_view module;
  Tensor Draft::*member;
  std::string_view adapter{};
};

std::optional<Key> parse_key(const TensorEntry& entry) {
  const std::string_view key = entry.name;
  const auto without = [](std::string_view text, std::string_view end) {
    return text.substr(0, text.size() - end.size());
  };
  for (const Suffix& suffix : kOthers) {
    if (key.ends_with(suffix.text)) return Key{without(key, suffix.text), suffix.member};
  }
  const std::string_view stem = key.ends_with(".weight") ? without(key, ".weight") : key;
  const std::string_view last = stem.substr(std::min(stem.rfind('.'), stem.size()));
  for (const std::string_view adapter : {std::string_view(), last}) {
    for (const Suffix& suffix : kFactors) {
      if (adapter != ".bias" && without(stem, adapter).ends_with(suffix.text))
        return Key{without(without(stem, adapter), suffix.text), suffix.member, adapter};
    }
  }
  // FastH3's gates also come in a file of their own, under a checkpoint's names.
  if (key.ends_with(".to_gate_compress.weight")) return Key{stem, &Draft::set_weight};
  if (key.ends_with(".weight") && entry.shape.size() == 3) return Key{stem, &Draft::weights};
  if (key.ends_with(".bias") && entry.shape.size() == 2) return Key{without(key, ".bias"), &Draft::biases};
  return {};
}

std::string weights_file(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  for (const char* name : kUsualFiles) {
    if (fs::exists(fs::path(path) / name, ignored)) return (fs::path(path) / name).string();
  }
  const fs::path trained = fs::path(path) / "lora.safetensors";
  if (fs::exists(trained, ignored) && fs::exists(fs::path(path) / "state.safetensors", ignored)) return trained;
  std::vector<fs::path> files(fs::directory_iterator(path, ignored), {});
  std::erase_if(files, [](const fs::path& file) { return file.extension() != ".safetensors"; });
  require(!files.empty() || !fs::exists(fs::path(path) / "adapter_model.bin", ignored), path,
          " holds a pickled adapter_model.bin, which is not supported; save it with safe_serialization=True");
  require(files.size() == 1, path, " is a folder with no ", kUsualFiles[0], " or ", kUsualFiles[1],
          "; name the LoRA's file");
  return files[0].string();
}

/// A file's tensors, or a caller's.
struct Source {
  const std::string& path;
  const std::vector<TensorEntry>& entries;  ///< sorted by name
  std::function<Tensor(const std::string& name)> host_copy;
  ThreadPool& threads;
};

Tensor read_tensor(const Source& file, const TensorEntry& entry, Tensor Draft::*member) {
  const DType dtype = entry.dtype.value_or(DType::u8);
  const bool is_float = dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f64;
  const bool may_be_integer = member == &Draft::alpha || member == &Draft::new_shape;
  require(is_float || (may_be_integer && (dtype == DType::i64 || dtype == DType::i32)), file.path, ": ", entry.name,
          " is ", entry.type, ", but a LoRA's tensors must be F32, BF16 or F16");
  require(entry.bytes > 0, file.path, ": ", entry.name, " is empty");
  Tensor tensor = file.host_copy(entry.name);
  // A LoKr's unused alpha of 1e10 is infinite in F16.
  if (member == &Draft::alpha) return tensor;
  if (dtype == DType::f64) tensor = tensor.to(DType::f32);
  require(first_not_finite(tensor.data(), tensor.dtype(), tensor.size()) < 0, file.path, ": ", entry.name,
          " holds NaN or infinity");
  return tensor;
}

std::map<std::string, Draft> read_drafts(const Source& file, LoraFile& lora) {
  std::map<std::string, Draft> drafts;
  std::string_view adapter;
  std::vector<std::tuple<const TensorEntry*, Draft*, Tensor Draft::*>> reads;
  std::set<const Tensor*> taken;
  for (const TensorEntry& entry : file.entries) {
    for (const auto& [mark, method] : kOtherMethods) {
      require(entry.name.find(mark) == std::string::npos, lora.path, ": ", entry.name, " belongs to ", method,
              " and cannot run as a side branch");
    }
    const auto is_in_name = [&](const char* mark) { return entry.name.find(mark) != std::string::npos; };
    if (std::ranges::any_of(kForTraining, is_in_name)) continue;
    const std::optional<Key> key = parse_key(entry);
    if (!key) {
      lora.unknown_keys.push_back(entry.name);
      continue;
    }
    if (adapter.empty()) adapter = key->adapter;
    require(key->adapter.empty() || key->adapter == adapter, lora.path, " holds two adapters, ", adapter, " and ",
            key->adapter, "; save each by itself");
    const std::string name = without_wrappers(std::string(key->module));
    Draft& module = drafts[name];
    module.name = name;
    require(taken.insert(&(module.*key->member)).second, lora.path, ": ", entry.name, " repeats a factor that ",
            module.name, " already has");
    reads.emplace_back(&entry, &module, key->member);
    module.keys.push_back(entry.name);
    module.has_adapter_name |= key->adapter == ".default";
  }
  file.threads.run(std::ssize(reads), [&](int64_t index, int /*worker*/) {
    const auto& [entry, module, member] = reads[index];
    module->*member = read_tensor(file, *entry, member);
  });
  return drafts;
}

// Factors under names that we do not know would otherwise be reported as absent.
void check_spelling(const LoraFile& lora, const Draft& module) {
  if (module.down && module.up) return;
  const auto key = std::ranges::lower_bound(lora.unknown_keys, module.name + ".");
  if (key == lora.unknown_keys.end() || !key->starts_with(module.name + ".")) return;
  fail(lora.path, ": ", *key,
       " binds to nothing: factors are named lora_A.weight and lora_B.weight, or lora_down.weight and lora_up.weight");
}

Tensor transposed(const Tensor& matrix) {
  if (!matrix || matrix.rank() != 2) return matrix;
  const std::vector<float> values = matrix.floats();
  Tensor result = Tensor::empty({matrix.cols(), matrix.rows()}, DType::f32);
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (int64_t col = 0; col < matrix.cols(); ++col) result.row<float>(col)[row] = values[row * matrix.cols() + col];
  }
  return result;
}

bool can_multiply(const Tensor& up, const Tensor& down) {
  return up && down && up.rank() == 2 && down.rank() == 2 && up.cols() == down.rows();
}

void take_lokr(const std::string& path, Draft& module) {
  if (!module.w1 && !module.outer_up && !module.outer_down && !module.w2 && !module.w2_a && !module.w2_b) return;
  require(!module.down && !module.up, path, ": ", module.name, " has the factors of both a LoRA and a LoKr");
  const auto check = [&](std::string_view name, const Tensor& whole, const Tensor& a, const Tensor& b) {
    require(whole ? whole.rank() == 2 && !a && !b : can_multiply(a, b), path, ": ", module.name, " needs the matrix ",
            name, ", or else ", name, "_a [rows, rank] and ", name, "_b [rank, cols]");
  };
  check("lokr_w1", module.w1, module.outer_up, module.outer_down);
  check("lokr_w2", module.w2, module.w2_a, module.w2_b);
  require(!module.outer_down || module.outer_up.rows() * module.outer_down.cols() <= kMostUnstoredElements, path, ": ",
          module.name, ".lokr_w1_a and lokr_w1_b are too large");
  if (module.w1) module.outer_up = module.w1;
  module.up = module.w2 ? module.w2 : module.w2_a;
  module.down = module.w2_b;
}

void check_factors(const std::string& path, const Draft& module) {
  require(!module.alpha || module.alpha.size() == 1, path, ": ", module.name, ".alpha is ", module.alpha.shape(),
          ", not one number");
  if (module.is_lokr()) return;
  if (!module.down && !module.up) {
    require(!module.alpha, path, ": ", module.name, ".alpha has no A and B to scale");
    require(!module.up_bias && !module.new_shape, path, ": ", module.keys[0], " has no A and B to go with");
    return;
  }
  require(module.down && module.up, path, ": ", module.name, " has ", module.down ? "A but no B" : "B but no A");
  require(can_multiply(module.up, module.down), path, ": ", module.name, " has A ", module.down.shape(), " and B ",
          module.up.shape(), ", but they must be [rank, inputs] and [outputs, rank]");
}

Shape shape_in(const std::string& path, const Draft& module) {
  Shape shape;
  for (const float extent : module.new_shape.floats()) {
    require(extent >= 1 && extent <= 1 << 24, path, ": ", module.name, ".reshape_weight is not a shape");
    shape.push_back(static_cast<int64_t>(extent));
  }
  return shape;
}

LoraFile read_modules(const Source& file, const LoraSettings& settings, std::optional<double> alpha) {
  LoraFile lora{file.path, std::ssize(file.entries), settings};
  refuse_variants(lora.settings);
  // mlx-lm computes x A B.
  const bool is_transposed = lora.settings.find({"lora_parameters"}).has_value();
  for (auto& [name, module] : read_drafts(file, lora)) {
    check_spelling(lora, module);
    if (is_transposed) {
      module.down = transposed(module.down);
      module.up = transposed(module.up);
    }
    take_lokr(lora.path, module);
    check_factors(lora.path, module);
    if (module.new_shape) module.reshape = shape_in(lora.path, module);
    lora.modules.push_back(static_cast<const LoraModule&>(module));
  }
  const std::vector<LoraModule> parameters = take_parameter_modules(lora);
  refuse_excluded_modules(lora);
  LoraScales scales(lora, alpha);
  for (LoraModule& module : lora.modules) {
    if (module.up) scales.apply(module);
  }
  for (const LoraModule& module : parameters)
    std::ranges::move(as_linear_modules(module, scales, lora.settings), std::back_inserter(lora.modules));
  return lora;
}

}  // namespace

int64_t LoraModule::rank() const {
  if (down) return down.rows();
  return outer_down ? outer_down.rows() : 0;
}

LoraFile read_lora(const std::string& path, ThreadPool& threads, std::optional<double> alpha) {
  const SafetensorsFile file(weights_file(path));
  require(!file.entries().empty(), file.path(), " holds no tensors");
  const auto host_copy = [&](const std::string& key) { return file.tensor(key); };
  return read_modules({file.path(), file.entries(), host_copy, threads}, LoraSettings(file), alpha);
}

LoraFile read_lora(const std::string& name, const std::map<std::string, Tensor>& tensors, ThreadPool& threads,
                   std::optional<double> alpha) {
  require(!tensors.empty(), name, " holds no tensors");
  std::vector<TensorEntry> entries;
  for (const auto& [key, tensor] : tensors) {
    require(static_cast<bool>(tensor), name, ": ", key, " is empty");
    entries.push_back(TensorEntry::of(key, tensor.dtype(), tensor.shape()));
  }
  const auto host_copy = [&](const std::string& key) { return tensors.at(key).to(Device::cpu()).clone(); };
  return read_modules({name, entries, host_copy, threads}, {name, std::string(kHeaderSource), Json::Object{}}, alpha);
}

}  // namespace halfbyte::io
