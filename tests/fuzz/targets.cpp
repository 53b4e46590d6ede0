#include "fuzz/targets.h"

#include <filesystem>
#include <stdexcept>

#include "core/error.h"
#include "fuzz/sketch.h"
#include "io/tensor_files.h"
#include "io/trace_source.h"
#include "jobs/convert/convert.h"
#include "jobs/h3/sample/resident_denoiser.h"
#include "jobs/inspect.h"
#include "jobs/single_layer.h"
#include "jobs/trace.h"
#include "runtime/language/decoder.h"

namespace halfbyte::fuzz {
namespace {

namespace fs = std::filesystem;

/// One of `choices`, by the input alone, so that a fault can be repeated.
template <class Choice>
Choice pick(std::string_view input, std::initializer_list<Choice> choices) {
  return choices.begin()[input.size() % choices.size()];
}

LoadOptions choices_for(std::string_view input) {
  return {.device = "cpu", .precision = pick(input, {"w4a16", "w4a8", "w4a4"}), .threads = 1};
}

void read_values(const io::TensorFiles& files) {
  for (const std::string& name : files.names()) {
    accepts([&] { files.tensor(name).clone(); });
    accepts([&] { files.floats(name).floats(); });
  }
}

void read_safetensors(std::string_view input, const std::string& scratch) {
  const std::string path = scratch + "/file.safetensors";
  write_bytes(path, input);
  read_values(io::TensorFiles(path));
  accepts([&] { jobs::inspect(path, {.verify = true, .threads = 1}).dump(); });
  const auto trace = io::open_safetensors_trace(path);
  for (const io::TraceStage& stage : trace->stages()) trace->rows(stage.name, 0, stage.rows());
}

void read_index(std::string_view input, const std::string& scratch) {
  const std::string folder = scratch + "/model";
  write_sketch(input, folder);
  for (const io::Shards shards : {io::Shards::some, io::Shards::all}) {
    const io::TensorFiles files(folder, shards);
    for (const io::SafetensorsFile& shard : files.shards())
      HB_ASSERT(fs::canonical(shard.path()).string().starts_with(fs::canonical(folder).string() + "/"));
    read_values(files);
    accepts([&] { jobs::inspect(folder, {.verify = shards == io::Shards::all, .threads = 1}).dump(); });
  }
}

void run_layer(const io::Checkpoint& checkpoint, const std::string& name, const LoadOptions& choices) {
  const io::LayerRequest last{.expert = checkpoint.info(name).experts - 1};
  jobs::SingleLayer layer(checkpoint, {name}, runtime::resolve(choices), last);
  layer.weight();
  layer(Tensor::from(std::vector<float>(layer.inputs(), 1), {1, layer.inputs()}));
}

void read_dialects(std::string_view input, const std::string& scratch) {
  const std::string folder = scratch + "/model";
  const std::string output = scratch + "/converted";
  write_sketch(input, folder);
  fs::remove_all(output);
  const bool is_plain = accepts([&] { const io::Checkpoint checkpoint(folder); });
  using enum io::Layout;
  const io::Layout layout = is_plain ? automatic : pick(input, {modelopt, comfy, modelopt_swizzled});
  const io::Checkpoint checkpoint(folder, layout);
  accepts([&] { jobs::inspect(folder, {.layout = layout, .verify = true, .threads = 1}).dump(); });
  for (const std::string& name : checkpoint.layers()) accepts([&] { run_layer(checkpoint, name, choices_for(input)); });

  jobs::ConvertOptions options{.threads = 1};
  const std::string_view wanted =
      pick(input, {"modelopt", "compressed-tensors", "comfy", "quark", "nvfp4", "mxfp4", "bf16"});
  if (!accepts([&] { options.dialect = io::parse_dialect(wanted); })) options.set_target(jobs::parse_target(wanted));
  if (!accepts([&] { jobs::convert(checkpoint, output, options).dump(); })) return;
  try {
    const io::Checkpoint written(output);
  } catch (const Error& error) {
    throw std::logic_error(cat("convert wrote what cannot be read: ", error.what()));
  }
}

void read_adapters(std::string_view input, const std::string& scratch) {
  const std::string lora = scratch + "/lora";
  write_sketch(input, lora);
  const bool suits_language = accepts([&] {
    runtime::ResidentModel model(io::Checkpoint(scratch + "/llama"), choices_for(input), {}, {{lora, 1}});
    runtime::all_logits(model, std::vector<int32_t>{1}, 1);
  });
  if (suits_language) return;
  jobs::ResidentDenoiser model(io::Checkpoint(scratch + "/h3"), choices_for(input));
  const std::string grid = lora + "/grid.safetensors";
  model.load_lora("fuzz", lora, 1, {.time_grid = io::path_exists(grid) ? grid : ""}).dump();
  if (model.model().has_gates()) return;  // such a block cannot run alone
  const jobs::BlockCall block(model, 0, Tensor::zeros({1, 3}, DType::f32), Tensor::zeros({1}, DType::f32),
                              Tensor::from(std::vector<float>{0, 1, 0}, {1, 3}));
  block(Tensor::zeros({1, model.model().config().hidden}, DType::f32));
}

void read_case(std::string_view input, const std::string& scratch) {
  // A case may name a model anywhere, and the fuzzer has no business outside its own folder.
  for (const std::string_view way_out : {"\"/", "..", "\\"})
    require(input.find(way_out) == std::string_view::npos, "the case may leave its folder");
  const std::string folder = scratch + "/inner/case";
  write_sketch(input, folder);
  LoadOptions choices = choices_for(input);
  if (input.find("\"lm\"") == std::string_view::npos) choices.max_memory = "400M";
  // A sketch's values repeat, which can look like either order.
  if (input.find("\"h3-pipeline\"") != std::string_view::npos) choices.qkv_order = "banded";
  int reports = 0;
  const auto stop_long_job = [&](int64_t /*done*/, int64_t /*total*/) { require(++reports < 200, "a long job"); };
  const auto tokenize = [](const std::string& /*folder*/, const std::string& text) {
    if (text.starts_with("<|vision_start|>")) return std::vector{265, 268, 266};  // as in h3-pipeline-tiny
    return std::vector<int32_t>(text.begin(), text.begin() + std::min<int64_t>(std::ssize(text), 2));
  };
  jobs::trace(folder, scratch + "/trace.safetensors", choices, stop_long_job, tokenize).dump();
}

}  // namespace

bool accepts(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::span<const Target> targets() {
  static const std::vector<Target> kTargets{
      {"safetensors", safetensors_seeds, read_safetensors, {"io/safetensors", "io/trace", "io/dialects/comfy"}},
      {"index", index_seeds, read_index, {"io/tensor_files"}},
      {"dialects", dialect_seeds, read_dialects, {"io/", "jobs/convert", "models/naming"}},
      {"adapters", adapter_seeds, read_adapters, {"io/lora", "models/h3/adapter", "models/h3/modules"}},
      {"case", case_seeds, read_case, {"jobs/trace", "jobs/h3/trace", "jobs/h3/video/parts", "models/"}},
  };
  return kTargets;
}

}  // namespace halfbyte::fuzz
