#include "jobs/synth/synth.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "formats/rotate_pairs.h"
#include "io/checkpoint_writer.h"
#include "io/rotations.h"
#include "io/staging.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kPieceBytes = int64_t{1} << 19;  // stays in cache from drawing to writing
constexpr int64_t kPiecesPerReport = 256;
constexpr int64_t kMostLayers = 10'000;
constexpr uint8_t kFirstNvfp4Scale = 0x70;
constexpr float kNvfp4ScaleDeviation = 187.6F;  // of the 8 bytes from that one: 128, 144, ... 240

/// Work that any thread may do.
struct Piece {
  int64_t bytes;
  std::function<void(const io::CheckpointWriter&)> write;
};

// Bytes `first` onwards of the sequence; `first` is a multiple of 8.
Tensor draw_bytes(const Random& random, int64_t first, const Shape& shape) {
  const int64_t words = ceil_div(element_count(shape), 8);
  const Tensor drawn = Tensor::empty({words}, DType::i64);
  auto* bits = drawn.data<uint64_t>();
  for (int64_t word = 0; word < words; ++word) bits[word] = random.bits(static_cast<uint64_t>(first / 8 + word));
  return drawn.reinterpret(DType::u8, shape);
}

// A sum of four bytes is near enough to a normal value, and many times cheaper.
Tensor draw_dense(const Random& random, const nn::TensorSpec& tensor, int64_t first, int64_t count) {
  constexpr float kSumMean = 510;
  constexpr float kSumDeviation = 147.8F;
  const Tensor values = draw_bytes(random, 4 * first, {4 * count}).reinterpret(DType::f32, {count});
  const float unit = tensor.init.deviation / kSumDeviation;
  for (float* value = values.data<float>(); value < values.data<float>() + count; ++value) {
    uint32_t bytes = 0;
    std::memcpy(&bytes, value, sizeof bytes);
    const uint32_t pairs = (bytes & 0x00FF00FFU) + (bytes >> 8 & 0x00FF00FFU);
    *value = tensor.init.mean +
             (static_cast<float>(static_cast<int32_t>((pairs + (pairs >> 16)) & 0xFFFFU)) - kSumMean) * unit;
  }
  if (tensor.init.dtype != DType::e4m3) return values.to(tensor.init.dtype);
  Tensor codes = Tensor::empty({count}, DType::e4m3);
  std::transform(values.data<float>(), values.data<float>() + count, codes.data<uint8_t>(), encode_e4m3);
  return codes;
}

// Turns random bytes into block scales. MXFP4 has no global scale, so it mixes two exponents to reach the deviation.
void shape_scales(const Tensor& scales, Format format, float deviation) {
  auto* begin = scales.data<uint8_t>();
  uint8_t* end = begin + scales.size();
  if (format == Format::nvfp4) {
    std::transform(begin, end, begin, [](uint8_t byte) { return kFirstNvfp4Scale + byte % 8; });
    return;
  }
  const float wanted = deviation / nn::kFp4CodeDeviation;
  const int exponent = std::ilogb(wanted);
  const float excess = std::ldexp(wanted, -exponent);
  const auto larger_below = static_cast<int>(256 * (excess * excess - 1) / 3);
  std::transform(begin, end, begin, [=](uint8_t byte) { return 127 + exponent + (byte < larger_below ? 1 : 0); });
}

Tensor draw_codes(const Random& random, const nn::TensorSpec& tensor, int64_t first, int64_t count) {
  Tensor bytes = draw_bytes(random, first, {count});
  if (tensor.init.dtype == DType::e8m0) shape_scales(bytes, Format::mxfp4, tensor.init.deviation);
  return bytes;
}

void add_values(const nn::TensorSpec& tensor, const Random& random, std::vector<Piece>& pieces) {
  const int64_t size = element_count(tensor.shape);
  const int64_t width = element_bytes(tensor.init.dtype);
  if (tensor.init.values) {
    pieces.push_back({size * width, [=](const auto& writer) {
                        writer.write(tensor.name, tensor.init.values.to(tensor.init.dtype));
                      }});
    return;
  }
  const bool is_raw = tensor.init.dtype == DType::i8 || tensor.init.dtype == DType::e8m0;
  const auto draw = is_raw ? draw_codes : draw_dense;
  const int64_t step = is_raw ? kPieceBytes : kPieceBytes / 4;
  for (int64_t first = 0; first < size; first += step) {
    const int64_t count = std::min(step, size - first);
    pieces.push_back({count * width, [=](const auto& writer) {
                        writer.write(tensor.name, draw(random, tensor, first, count), first * width);
                      }});
  }
}

void add_dense(const nn::TensorSpec& tensor, const Random& random, io::CheckpointPlan& plan,
               std::vector<Piece>& pieces) {
  plan.tensors.push_back(io::TensorEntry::of(tensor.name, tensor.init.dtype, tensor.shape));
  add_values(tensor, random, pieces);
}

void add_fp4(const io::StoredLayer& layer, int64_t expert, float deviation, const Random& random,
             std::vector<Piece>& pieces) {
  const int64_t band = round_up(ceil_div(kPieceBytes, layer.row_bytes()), io::CheckpointWriter::kBandRows);
  const Random scale_random = random.fork("scales");
  for (int64_t begin = 0; begin < layer.info.rows; begin += band) {
    const int64_t rows = std::min(band, layer.info.rows - begin);
    const auto write = [=, &layer](const io::CheckpointWriter& writer) {
      const int64_t blocks = layer.blocks_per_row();
      const Tensor scales = draw_bytes(scale_random, begin * blocks, {rows, blocks});
      shape_scales(scales, layer.info.format, deviation);
      writer.write_band(layer, expert, begin, draw_bytes(random, begin * layer.row_bytes(), {rows, layer.row_bytes()}),
                        scales);
      if (begin == 0)
        writer.write_scales(layer, expert, {deviation / (nn::kFp4CodeDeviation * kNvfp4ScaleDeviation)}, 0);
    };
    pieces.push_back({rows * layer.row_bytes(), write});
  }
}

void add_fp8(const io::StoredLayer& layer, float deviation, const Random& random, std::vector<Piece>& pieces) {
  constexpr float kCodeDeviation = 100;  // no draw is 3.5 times that, and E4M3 ends at 448
  const nn::TensorSpec codes =
      nn::parameter(layer.codes, {layer.info.rows, layer.info.cols}, {0, kCodeDeviation, DType::e4m3});
  add_values(codes, random, pieces);
  pieces.push_back(
      {0, [=, &layer](const auto& writer) { writer.write_scales(layer, 0, {deviation / kCodeDeviation}, 0); }});
}

void add_rotation(io::StoredLayer& layer, const Random& random, io::CheckpointPlan& plan, std::vector<Piece>& pieces) {
  const int64_t cols = layer.info.cols;
  if (cols % kRotationGroup != 0) return;
  layer.info.rotation_rounds = kMostRotationRounds;
  io::plan_rotation(layer.name, kMostRotationRounds, cols, plan.tensors);
  pieces.push_back({cols * (3 * kMostRotationRounds + 2), [=, &layer](const io::CheckpointWriter& writer) {
                      io::write_rotation(writer, layer.name, draw_rotation(random, kMostRotationRounds, cols));
                    }});
}

/// Returns the name that its bias has, or would have.
std::string add_layer(const nn::TensorSpec& layer, Format format, const Random& random, io::CheckpointPlan& plan,
                      std::vector<Piece>& pieces) {
  const std::string& name = layer.stored_name();
  const bool is_table = layer.role == nn::TensorRole::embedding || layer.role == nn::TensorRole::head;
  nn::RandomInit init = layer.init;
  if (init.deviation == 0) init.deviation = is_table ? 0.02F : nn::fan_in_deviation(layer.shape.back());
  if (format == Format::dense || layer.role != nn::TensorRole::projection) {
    const std::string weight = name + ".weight";
    add_dense(nn::parameter(weight, layer.shape, init),
              random.fork(layer.role == nn::TensorRole::projection ? name : weight), plan, pieces);
    return name + ".bias";
  }
  io::StoredLayer wanted{name,
                         {.format = format,
                          .rows = layer.shape.end()[-2],
                          .cols = layer.shape.back(),
                          .experts = layer.is_stack() ? layer.shape[0] : 0,
                          .has_bias = layer.bias == nn::Bias::required}};
  if (init.dtype == DType::e4m3) {
    wanted.info.format = Format::fp8;
    wanted.code_dtype = DType::e4m3;
  }
  const auto planned = io::plan_layer(plan.dialect, wanted);
  require(planned.has_value(), name, " is ", layer.shape, ", which ", name_of(plan.dialect), " cannot hold as ",
          name_of(format));
  io::StoredLayer& stored = plan.layers.emplace_back(planned.value());
  if (stored.info.format == Format::fp8) {
    add_fp8(stored, init.deviation, random.fork(name), pieces);
    return stored.bias;
  }
  for (int64_t expert = 0; expert < stored.matrices(); ++expert)
    add_fp4(stored, expert, init.deviation, random.fork(layer.is_stack() ? cat(name, ".", expert) : name), pieces);
  if (plan.dialect == io::Dialect::paroquant) add_rotation(stored, random.fork(name).fork("rotation"), plan, pieces);
  return stored.bias;
}

void write_pieces(const std::vector<Piece>& pieces, const io::CheckpointWriter& writer, ThreadPool& threads,
                  const Progress& progress) {
  int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes;
  int64_t done = 0;
  for (int64_t first = 0; first < std::ssize(pieces); first += kPiecesPerReport) {
    const auto batch = std::span(pieces).subspan(first, std::min(kPiecesPerReport, std::ssize(pieces) - first));
    threads.run(std::ssize(batch), [&](int64_t index, int /*worker*/) { batch[index].write(writer); });
    for (const Piece& piece : batch) done += piece.bytes;
    if (progress) progress(done, total);
  }
}

SynthResult synth_folder(const models::SynthModel& model, const std::string& output, const SynthOptions& options,
                         const Progress& progress) {
  require(!output.ends_with(".safetensors"), "this preset is a folder of several files; name a folder, not ", output);
  io::Staging folder(output, io::Staging::Kind::folder);
  SynthResult total{output};
  int64_t written = 0;
  for (const models::SynthModel& part : model.parts) {
    const SynthResult one = synth(part, cat(folder.path(), "/", part.path), options, [&](int64_t done, int64_t all) {
      constexpr int64_t kSteps = 1000;
      if (progress) progress(kSteps * written + kSteps * done / all, kSteps * std::ssize(model.parts));
    });
    total = {output, total.tensors + one.tensors, total.weights + one.weights, total.bytes + one.bytes};
    ++written;
  }
  for (const auto& [path, text] : model.text_files) io::write_text_file(cat(folder.path(), "/", path), text);
  folder.publish();
  return total;
}

}  // namespace

SynthResult synth(const models::SynthModel& model, const std::string& output, const SynthOptions& options,
                  const Progress& progress) {
  if (!model.parts.empty()) return synth_folder(model, output, options, progress);
  HB_ASSERT(is_fp4(options.format) || options.format == Format::dense);
  io::CheckpointPlan plan{.dialect = model.dialect, .config = model.config, .single_file = model.config.is_null()};
  // ComfyUI has no MXFP4. ModelOpt's names for it need neither a marker nor a config.
  if (plan.dialect == io::Dialect::comfy && options.format == Format::mxfp4) plan.dialect = io::Dialect::modelopt;
  HB_ASSERT(!options.rotated || options.format == Format::mxfp4);
  if (options.rotated) plan.dialect = io::Dialect::paroquant;
  if (!plan.single_file) plan.metadata = {{"format", "pt"}};
  require(plan.single_file || !output.ends_with(".safetensors"),
          "this preset is a folder with a config; name a folder, not ", output);
  plan.layers.reserve(model.tensors.size());  // pieces refer to the elements

  const Random random(options.seed);
  std::vector<Piece> pieces;
  int64_t weights = 0;
  const auto add_parameter = [&](const std::string& name, const Shape& shape, const nn::RandomInit& init) {
    add_dense(nn::parameter(name, shape, init), random.fork(name), plan, pieces);
  };
  for (const nn::TensorSpec& spec : model.tensors) {
    if (spec.tied) continue;
    // An i8 tensor holds two FP4 codes in a byte, and an e8m0 one only their scales.
    weights += element_count(spec.shape) * (spec.init.dtype == DType::i8 ? 2 : spec.init.dtype == DType::e8m0 ? 0 : 1);
    if (!spec.is_layer()) {
      add_parameter(spec.stored_name(), spec.shape, spec.init);
      continue;
    }
    const std::string bias = add_layer(spec, options.format, random, plan, pieces);
    if (spec.bias != nn::Bias::required) continue;
    const Shape outputs(spec.shape.begin(), spec.shape.end() - 1);
    add_parameter(bias, outputs, {0, spec.init.bias_deviation, spec.init.dtype});
    weights += element_count(outputs);
  }

  io::CheckpointWriter writer(output, plan);
  ThreadPool threads(options.threads);
  write_pieces(pieces, writer, threads, progress);
  // Waiting for the disk would take longer than writing the model again.
  writer.publish(io::Flush::no);
  return {output, writer.tensor_count(), weights, writer.bytes()};
}

SynthResult synth(std::string_view preset, const std::string& output, const SynthOptions& options,
                  const Progress& progress) {
  require(options.layers >= 0 && options.layers <= kMostLayers, "a model can have 1 to ", kMostLayers, " layers, not ",
          options.layers);
  for (const models::Family& family : models::families()) {
    const auto known = std::ranges::find(family.presets, preset, &models::Preset::name);
    if (known == family.presets.end()) continue;
    require(options.experts == 0 || known->experts > 0, preset, " has no experts, so --experts does not apply");
    require(options.experts >= 0 && options.experts <= known->experts, "this model has 1 to ", known->experts,
            " experts, not ", options.experts);
    const models::SynthModel model =
        known->describe({options.layers > 0 ? options.layers : known->layers,
                         options.experts > 0 ? options.experts : known->experts, options.format, options.seed});
    require(!options.rotated || (known->experts == 0 && model.parts.empty()), preset,
            " has no ParoQuant form; use --to mxfp4");
    return synth(model, output, options, progress);
  }
  std::string names;
  for (const std::string_view name : synth_presets()) names += cat(names.empty() ? "" : ", ", name);
  fail("unknown preset '", preset, "': expected one of ", names);
}

std::vector<std::string_view> synth_presets() {
  std::vector<std::string_view> names;
  for (const models::Family& family : models::families()) {
    for (const models::Preset& preset : family.presets) names.push_back(preset.name);
  }
  return names;
}

}  // namespace halfbyte::jobs
