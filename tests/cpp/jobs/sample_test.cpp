// Whole H3 runs on a small synthetic model, on every backend. The Python tests compare the model with diffusers.
#include <unistd.h>

#include <cmath>
#include <filesystem>

#include "core/arena.h"
#include "core/error.h"
#include "halfbyte/h3_model.h"
#include "jobs/h3/sample/sample.h"
#include "jobs/synth/synth.h"
#include "kernels/recipes.h"
#include "kernels/reference/reference.h"
#include "models/h3/family.h"
#include "nn/fusion.h"
#include "support/support.h"

namespace halfbyte::jobs {
namespace {

using test::fails_with;
using test::relative_error;
using test::same_bits;

constexpr h3::Config small(int64_t blocks) {
  return {.hidden = 256, .blocks = blocks, .refiner_blocks = 1, .heads = 2, .ffn = 256, .text_width = 64};
}

/// Written once for all tests.
struct Files {
  Files() {
    synth(describe_h3(small(2)), model);
    synth(describe_h3(small(8)), deep_model);
    h3::Config gated = small(2);
    gated.has_gates = true;
    synth(describe_h3(gated), fast_model);
    synth(describe_h3_lora(gated, 12), fast_lora);
    synth(describe_h3_lora(small(2), 12), lora);
  }
  ~Files() { std::filesystem::remove_all(folder); }

  std::string folder = cat(::testing::TempDir(), "halfbyte-sample-", getpid());
  std::string model = folder + "/model.safetensors";
  std::string deep_model = folder + "/deep.safetensors";
  std::string fast_model = folder + "/fast.safetensors";
  std::string fast_lora = folder + "/fast-lora.safetensors";
  std::string lora = folder + "/lora.safetensors";
};

const Files& files() {
  static const Files kFiles;
  return kFiles;
}

/// 35 rows. Three steps, as two never leave Euler.
SampleRequest short_clip() { return {.width = 96, .height = 64, .frames = 5, .steps = 3, .seed = 7, .text_tokens = 7}; }

h3::Latents run(ResidentDenoiser& resident, const SampleRequest& request = short_clip(), const nn::Probe& probe = {}) {
  const SampleJob job = make_job(resident, request);
  return sample(resident, job, plan_job(resident, job), {}, probe).latents;
}

bool same_bits(const h3::Latents& a, const h3::Latents& b) {
  return same_bits(a.video, b.video) && same_bits(a.audio, b.audio);
}

Json compare(ResidentDenoiser& resident, std::string_view fusion) {
  return compare_fusion(resident, make_job(resident, short_clip()), fusion, 0).report.to_json();
}

class Sample : public test::BackendTest {
 protected:
  static LoadOptions choices(const char* dtype, const char* precision) {
    return {.device = name_of(device()),
            .dtype = dtype,
            .precision = precision,
            .kernels = std::string(name_of(GetParam().kernels))};
  }
};

TEST_P(Sample, MatchesTheReferenceKernels) {
  ResidentDenoiser exact(io::Checkpoint(files().model), {.precision = "w4a16", .kernels = "reference"});
  exact.load_lora("style", files().lora, 1, {});
  const h3::Latents expected = run(exact);
  // In f32 only the order of sums differs. bf16 rounds about twenty times by 0.2%, and 8 bits eight times by 1%.
  for (const auto& [dtype, precision, bound] :
       {std::tuple{"f32", "w4a16", 2e-5}, {"bf16", "w4a16", 1e-2}, {"bf16", "w4a8", 3e-2}}) {
    ResidentDenoiser resident(io::Checkpoint(files().model), choices(dtype, precision));
    resident.load_lora("style", files().lora, 1, {});
    const h3::Latents latents = run(resident);
    EXPECT_LE(relative_error(latents.video, expected.video), bound) << dtype << " " << precision;
    EXPECT_LE(relative_error(latents.audio, expected.audio), bound) << dtype << " " << precision;
  }
}

TEST_P(Sample, EveryFusionIsBitExact) {
  for (const char* precision : {"w4a8", "w4a4"}) {
    for (const char* dtype : {"f32", "bf16"}) {
      ResidentDenoiser resident(io::Checkpoint(files().model), choices(dtype, precision));
      for (const std::string_view fusion : {nn::kModulateFusion, nn::kSwigluFusion, nn::kLoraProducerFusion}) {
        if (fusion == nn::kLoraProducerFusion) resident.load_lora("style", files().lora, 1, {});
        EXPECT_TRUE(compare(resident, fusion)["equal"].boolean()) << fusion << " " << dtype << " " << precision;
        EXPECT_TRUE(resident.fusion(fusion));
      }
    }
  }
}

TEST_P(Sample, StreamingGivesTheSameBitsWithinTheLimit) {
  ResidentDenoiser resident(io::Checkpoint(files().deep_model), choices("bf16", "w4a8"));
  resident.load_lora("style", files().lora, 1, {});
  const h3::Latents expected = run(resident);
  const SampleJob job = make_job(resident, short_clip());
  const MemoryPlan whole = plan_job(resident, job);
  ASSERT_EQ(whole.resident_blocks, 8);
  for (const int64_t fewer : {1, 5, 0}) {
    const int64_t limit = whole.total_bytes() - fewer * whole.weight_bytes / 8;
    resident.set_max_memory(cat(limit));
    const MemoryPlan plan = plan_job(resident, job);
    EXPECT_EQ(plan.resident_blocks == 8, fewer == 0);
    EXPECT_LE(plan.total_bytes(), limit);
    EXPECT_TRUE(same_bits(run(resident), expected)) << plan.resident_blocks << " blocks resident";
    EXPECT_LE(resident.model().store().bytes_held(), plan.weight_bytes);
  }
}

TEST_P(Sample, ABlockInPartsGivesTheSameBits) {
  constexpr int64_t kRows = 600;
  ResidentDenoiser resident(io::Checkpoint(files().fast_model), choices("bf16", "w4a8"));
  h3::Model& model = resident.model();
  Context& context = model.context();
  model.place(2);
  h3::RowTimes times{{0.2F, 0.5F}, {}};
  for (int32_t row = 0; row < kRows; ++row) times.adaln_rows.push_back(row / 100);
  h3::BlockInputs inputs = h3::block_inputs(model, 0, test::random_normal({kRows, 3}), times);
  const Tensor x = test::random_normal({kRows, 256}, DType::bf16).to(device());
  for (const SparseMethod method : {SparseMethod::none, SparseMethod::sol, SparseMethod::vsa}) {
    inputs.sparsity = {.method = method, .prefix_blocks = 1, .top_k = 2};
    inputs.parts = {};
    const Tensor whole = context.download(model.block(0).forward(context, x, inputs, {}));
    inputs.parts = {.heads = 1, .rows = 300};
    EXPECT_TRUE(same_bits(context.download(model.block(0).forward(context, x, inputs, {})), whole));
  }
}

TEST_P(Sample, ALongClipRunsInPartsWithinItsPlan) {
  if (!device().is_gpu()) GTEST_SKIP() << "takes a CPU minutes";
  const SampleRequest request{.frames = 243, .steps = 1, .text_tokens = 7};
  ResidentDenoiser resident(io::Checkpoint(files().model), choices("bf16", "w4a8"));
  const h3::Latents in_parts = run(resident, request);
  const MemoryPlan plan = plan_job(resident, make_job(resident, request));
  ASSERT_TRUE(h3::Parts::of(plan.rows));
  EXPECT_LE(resident.ctx().arena().reserved_bytes(), plan.work_bytes);
  nn::Recorder whole({});
  EXPECT_TRUE(same_bits(run(resident, request, nn::Probe(whole)), in_parts));
}

TEST_P(Sample, AClipThatNoDeviceCanHoldIsRefusedWithAdvice) {
  ResidentDenoiser resident(io::Checkpoint(files().model), choices("bf16", "w4a8"));
  // The hidden rows alone would take 35 TB.
  const Workload workload{.rows = int64_t{1} << 36, .text_rows = 100};
  EXPECT_TRUE(fails_with([&] { plan_memory(resident.model(), workload, 0); }, {"rows need", "smaller or shorter"}));
}

TEST_P(Sample, TheArenaNeverOutgrowsThePlan) {
  // Enough rows that the activations, and not the plan's slack, decide.
  const SampleRequest request{.width = 512, .height = 384, .frames = 22, .steps = 1};
  for (const auto& [precision, is_fused] : {std::pair{"w4a16", true}, {"w4a8", true}, {"w4a8", false}}) {
    ResidentDenoiser resident(io::Checkpoint(files().model), choices("bf16", precision));
    resident.set_fusion(nn::kSwigluFusion, is_fused);
    if (!is_fused) resident.load_lora("style", files().lora, 1, {});
    const MemoryPlan plan = plan_job(resident, make_job(resident, request));
    run(resident, request);
    EXPECT_EQ(resident.ctx().arena().reserved_bytes(), plan.work_bytes) << precision;
    EXPECT_LE(resident.model().param_bytes_held(), plan.adapter_bytes);
  }
}

TEST_P(Sample, ThePlanCountsSparseAttentionAndTheStepCache) {
  SampleRequest sol{
      .width = 512, .height = 384, .frames = 22, .steps = 1, .sparse = SparseMethod::sol, .step_cache = 0.04};
  sol.sol = {.dense_steps = 0, .dense_blocks = 0, .min_rows = 0};
  const SampleRequest vsa{
      .width = 512, .height = 384, .frames = 22, .sigmas = {{1}}, .vsa_sparsity = 0.9, .fast = true};
  for (const auto& [path, request] : {std::pair{files().model, sol}, {files().fast_model, vsa}}) {
    ResidentDenoiser resident(io::Checkpoint(path), choices("bf16", "w4a8"));
    const MemoryPlan plan = plan_job(resident, make_job(resident, request));
    run(resident, request);
    EXPECT_EQ(resident.ctx().arena().reserved_bytes(), plan.work_bytes) << path;
  }
}

TEST_P(Sample, TheGateSharesItsInputWithoutChangingABit) {
  for (const char* precision : {"w4a16", "w4a8", "w4a4"}) {
    for (const bool has_lora : {false, true}) {
      ResidentDenoiser resident(io::Checkpoint(files().fast_model), choices("bf16", precision));
      if (has_lora) resident.load_lora("style", files().fast_lora, 1, {});
      const SampleRequest request{.width = 96, .height = 64, .frames = 5, .sigmas = {{1}}, .vsa_sparsity = 0.5};
      nn::Recorder input({"blocks.1.norm1"});
      nn::Recorder outputs({"blocks.1.qkv", "blocks.1.gate_compress"});
      for (nn::Recorder* recorder : {&input, &outputs}) run(resident, request, nn::Probe(*recorder));
      for (const auto& [stage, layer] : {std::pair{"qkv", "qkv_proj"}, {"gate_compress", "to_gate_compress"}}) {
        const Tensor alone = resident.linear(cat("blocks.1.attn.", layer), input.result("blocks.1.norm1"));
        EXPECT_TRUE(same_bits(outputs.result(cat("blocks.1.", stage)), alone)) << stage << " " << precision;
      }
    }
  }
}

/// How much of `expected` is in `with` - `without`: 1 if the update keeps its whole effect. Rounding noise averages
/// out.
double share_kept(const Tensor& with, const Tensor& without, const std::vector<double>& expected) {
  const std::vector<float> a = with.floats();
  const std::vector<float> b = without.floats();
  double overlap = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    overlap += (a[i] - b[i]) * expected[i];
    size += expected[i] * expected[i];
  }
  return overlap / size;
}

std::vector<double> product(const std::vector<double>& x, const Tensor& weight, double scale = 1) {
  const std::vector<float> w = weight.floats();
  const int64_t cols = weight.cols();
  std::vector<double> y;
  for (int64_t begin = 0; begin < std::ssize(x); begin += cols) {
    for (int64_t n = 0; n < weight.rows(); ++n) {
      double sum = 0;
      for (int64_t k = 0; k < cols; ++k) sum += x[begin + k] * w[n * cols + k];
      y.push_back(scale * sum);
    }
  }
  return y;
}

TEST_P(Sample, AnUpdateOfOnePerCentKeepsItsWholeEffectInEveryPrecision) {
  constexpr double kStrength = 0.1;  // of a LoRA that is a tenth of the weight
  const io::SafetensorsFile lora(files().lora);
  const Tensor x = test::random_normal({40, 256}, DType::bf16);
  const std::vector<float> values = x.floats();
  const std::string key = "diffusion_model.blocks.1.mlp.fc1.lora_";
  const std::vector<double> expected = product(product({values.begin(), values.end()}, lora.tensor(key + "A.weight")),
                                               lora.tensor(key + "B.weight"), kStrength);
  for (const char* precision : {"w4a16", "w4a8", "w4a4"}) {
    for (const char* dtype : {"f32", "bf16"}) {
      ResidentDenoiser resident(io::Checkpoint(files().model), choices(dtype, precision));
      const Tensor without = resident.linear("blocks.1.mlp.fc1", x);
      resident.load_lora("faint", files().lora, kStrength, {});
      const Tensor with = resident.linear("blocks.1.mlp.fc1", x);
      EXPECT_NEAR(relative_error(with, without), 0.01, 0.002);
      // bf16's rounding is a quarter of the update, over 20,480 values.
      EXPECT_NEAR(share_kept(with, without, expected), 1, 0.01) << dtype << " " << precision;
    }
  }
}

TEST_P(Sample, SwitchingLorasOffRestoresTheBaseBits) {
  ResidentDenoiser resident(io::Checkpoint(files().model), choices("bf16", "w4a8"));
  const h3::Latents base = run(resident);
  resident.load_lora("style", files().lora, 1, {});
  const h3::Latents styled = run(resident);
  EXPECT_GT(relative_error(styled.video, base.video), 0.01);
  resident.set_loras({{"style", 0}});
  EXPECT_TRUE(same_bits(run(resident), base));
  resident.set_loras({{"style", 1}});
  EXPECT_TRUE(same_bits(run(resident), styled));
  resident.unload_lora("style");
  EXPECT_TRUE(same_bits(run(resident), base));
}

TEST_P(Sample, AStoppedRunLeavesTheModelUsable) {
  ResidentDenoiser resident(io::Checkpoint(files().model), choices("bf16", "w4a8"));
  const h3::Latents expected = run(resident);
  const SampleJob job = make_job(resident, short_clip());
  int calls_in_step = 0;
  const Progress stop = [&](int64_t done, int64_t /*total*/) { require(done == 0 || ++calls_in_step < 2, "stop"); };
  EXPECT_TRUE(fails_with([&] { compare_fusion(resident, job, nn::kSwigluFusion, 0, stop); }, {"stop"}));
  EXPECT_TRUE(resident.fusion(nn::kSwigluFusion));
  EXPECT_TRUE(same_bits(run(resident), expected));
}

TEST_P(Sample, ACallTakesAnotherRuntimesPackingAndTimestepsByRow) {
  ResidentDenoiser resident(io::Checkpoint(files().model), choices("f32", "w4a16"));
  Context& ctx = resident.ctx();
  const SampleJob job = make_job(resident, short_clip());
  const h3::LatentSize size = h3::size_of(job.noise);
  const models::LatentRows noise = h3::to_rows(job.noise);
  const std::array<models::Sigmas, 2> sigmas{{{0.83, 0.41}, {0.5, 0.2}}};
  const auto video_of = [&](const models::LatentRows& rows) {
    EXPECT_EQ(rows.video.device(), device());
    return ctx.download(rows.video);
  };
  h3::Denoiser own(resident.model(), h3::pack(job.prompt, size));
  own.prepare(sigmas);
  const Tensor expected = video_of(own.velocity(noise, {sigmas[0]}, {}));

  // All on the device and at a sigma that was never announced. Only AdaLN's GEMM has another height.
  const h3::Packing& packing = own.packing();
  h3::Denoiser given(resident.model(), {{packing.segments(), job.prompt.text_tags, packing.positions(), size},
                                        ctx.upload(job.prompt.text)});
  const models::LatentRows noisy{ctx.upload(noise.video), ctx.upload(noise.audio)};
  EXPECT_LE(relative_error(video_of(given.velocity(noisy, {sigmas[0]}, {})), expected), 1e-5);

  // The last row alone gets a timestep of its own.
  std::vector<float> timesteps;
  for (const h3::Segment& segment : packing.segments())
    timesteps.resize(segment.end, segment.role == h3::Role::audio ? 0.59F : 0.17F);
  timesteps.back() = 0.9F;
  const Tensor masked = video_of(given.velocity(noisy, {.sigmas = sigmas[1], .row_timesteps = timesteps}, {}));
  const auto change = [&](int64_t row) {
    return relative_error(masked.slice_rows(row, row + 1), expected.slice_rows(row, row + 1));
  };
  EXPECT_GE(change(masked.rows() - 1), 5 * change(0));
  EXPECT_TRUE(fails_with([&] { given.velocity({noisy.audio, noisy.audio}, {sigmas[0]}, {}); }, {"video rows must be"}));
}

TEST_P(Sample, TheStepCacheMissesWhenOnlyTheAudioRowsChange) {
  Context ctx(options());
  runtime::StepCache cache(ctx, {.threshold = 0.1, .warmup = 1, .limit = 9}, 5, {100, 8}, 3, 4);
  // x_0 = 1, the first block adds `audio` to row 3 and 2 to the others, and the other blocks add the step's number.
  const auto step = [&](float number, float audio) {
    const auto rows = [&](float of_audio, float of_rest) {
      std::vector values(800, of_rest);
      std::fill_n(values.begin() + 24, 8, of_audio);
      return ctx.upload(Tensor::from(values, {100, 8}).to(ctx.dtype()));
    };
    cache.before_first_block(rows(1, 1));
    const Tensor hidden = rows(1 + audio, 3);
    if (cache.skip_other_blocks(hidden)) return ctx.download(hidden).floats()[24];
    cache.after_last_block(rows(1 + audio + number, 3 + number));
    return 0.0F;
  };
  EXPECT_EQ(step(10, 2), 0);
  EXPECT_EQ(step(20, 2.125), 1 + 2.125 + 10);
  EXPECT_EQ(step(30, 3), 0);  // 0.5% of all rows, but 50% of the audio's
  EXPECT_EQ(step(40, 3), 1 + 3 + 30);
  EXPECT_EQ(step(50, 3), 0);  // the last step
  EXPECT_EQ(cache.hits(), (std::vector<int64_t>{1, 3}));
}

HB_TEST_ON_EVERY_BACKEND(Sample);

/// The reference, but for a fused SwiGLU of its own that may skip the rounding after SiLU.
class OwnSwiglu final : public kernels::Reference {
 public:
  explicit OwnSwiglu(bool rounds_silu) : rounds_silu_(rounds_silu) {}

  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override {
    if (source.kind != RowSource::Kind::swiglu || form.recipe == Recipe::wide) {
      Reference::prepare(ctx, source, form, out);
      return;
    }
    std::vector<float> rows = source.x.slice_cols(0, out.cols).floats();
    const std::vector<float> values = source.x.slice_cols(out.cols, 2 * out.cols).floats();
    for (size_t i = 0; i < rows.size(); ++i)
      rows[i] = (rounds_silu_ ? RoundToBf16()(silu(rows[i])) : silu(rows[i])) * values[i];
    Reference::prepare(ctx, RowSource::plain(Tensor::from(rows, {out.rows, out.cols}).to(DType::bf16)), form, out);
  }

 private:
  bool rounds_silu_;
};

TEST(CompareFusion, FailsWhenAFusedKernelDropsOneRounding) {
  for (const bool rounds_silu : {true, false}) {
    const OwnSwiglu kernels(rounds_silu);
    ResidentDenoiser resident(io::Checkpoint(files().model), {.device = "cpu", .dtype = "bf16", .precision = "w4a8"});
    kernels::substitute(resident.ctx(), kernels);
    const Json report = compare(resident, nn::kSwigluFusion);
    for (const char* key : {"equal", "video_equal", "audio_equal"}) EXPECT_EQ(report[key].boolean(), rounds_silu);
    EXPECT_EQ(report["video_max_abs"].number() == 0, rounds_silu);
    EXPECT_EQ(report["reference_checksums"].dump() == report["candidate_checksums"].dump(), rounds_silu);
  }
}

TEST(CompareFusion, RefusesAFusionThatAnotherSwitchHides) {
  ResidentDenoiser resident(io::Checkpoint(files().model), {.device = "cpu", .precision = "w4a8"});
  resident.load_lora("style", files().lora, 1, {});
  resident.set_fusion(nn::kLoraProducerFusion, false);
  EXPECT_TRUE(fails_with([&] { compare(resident, nn::kModulateFusion); }, {"applied to no layer"}));
}

class CountingPasses final : public kernels::Reference {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override {
    passes += form.recipe != Recipe::wide || source.kind != RowSource::Kind::plain ? 1 : 0;
    Reference::prepare(ctx, source, form, out);
  }

  mutable int passes = 0;
};

TEST(FastH3, MakesNoMorePassesOverTheRowsThanTheBaseModel) {
  const auto passes = [](const std::string& path) {
    const CountingPasses kernels;
    ResidentDenoiser resident(io::Checkpoint(path), {.device = "cpu", .precision = "w4a8", .recipe = "e4m3-token"});
    kernels::substitute(resident.ctx(), kernels);
    run(resident, {.width = 64, .height = 64, .frames = 5, .preset = "fasth3-4step", .text_tokens = 3});
    return kernels.passes;
  };
  EXPECT_EQ(passes(files().fast_model), passes(files().model));
}

TEST(H3Api, RunsAPresetAndItsAudit) {
  H3Model model(files().fast_model, {.device = "cpu"});
  H3SampleOptions options{.width = 64, .height = 64, .frames = 5, .text_tokens = 3, .audit = true};
  EXPECT_TRUE(fails_with([&] { model.sample(options); }, {"fasth3-v2", "fasth3-4step"}));
  options.preset = "fasth3-4step";
  const Json report = Json::parse(model.sample(options).report, "the report");
  EXPECT_EQ(report["sparse"].string(), "vsa");
  EXPECT_EQ(report["steps"].integer(), 4);
  EXPECT_EQ(report["audit"]["stages"].array().size(), 12U);  // five layers and attention in each block
}

TEST(SynthH3, HasTheRealFilesInventory) {
  int64_t tensors = 0;
  int64_t bytes = 0;
  for (const nn::TensorSpec& spec : describe_h3(models::h3::Config{}).tensors) {
    const int64_t biases = spec.bias == nn::Bias::required ? 1 : 0;
    const int64_t weights = element_count(spec.shape) + biases * spec.shape[0];
    // A projection has codes, block scales, the global scale and ComfyUI's marker.
    const bool is_quantised = spec.role == nn::TensorRole::projection;
    tensors += is_quantised ? 4 : 1 + biases;
    bytes += is_quantised ? weights * 9 / 16 + 4 + 19 : weights * element_bytes(spec.init.dtype);
  }
  EXPECT_EQ(tensors, 1132);
  constexpr int64_t kHeaderBytes = 116'008;
  EXPECT_EQ(bytes + kHeaderBytes, 12'528'636'800);
}

TEST(SynthH3, EachOfFiftyBlocksMovesItsInputAndStaysFinite) {
  const std::string path = files().folder + "/fifty.safetensors";
  synth(describe_h3(small(50)), path);
  ResidentDenoiser resident(io::Checkpoint(path), {.device = "cpu"});
  std::vector<std::string> stages{"hidden"};
  for (int index = 0; index < 50; ++index) stages.push_back(cat("blocks.", index, ".out"));
  nn::Recorder recorder(stages);
  run(resident, short_clip(), nn::Probe(recorder));
  for (size_t i = 1; i < stages.size(); ++i) {
    const double change = relative_error(recorder.result(stages[i]), recorder.result(stages[i - 1]));
    EXPECT_TRUE(change >= 0.05 && change < 1) << stages[i] << ": " << change;
  }
}

TEST(H3Api, GivesTheJobsLatents) {
  H3Model model(files().model, {.device = "cpu"});
  const Json receipt = Json::parse(model.load_lora(files().lora, {.name = "style", .strength = 0.5}), "receipt");
  EXPECT_EQ(receipt["tensors_bound"].integer(), 16);
  std::vector<int64_t> steps;
  const H3Latents latents = model.sample({.width = 96,
                                          .height = 64,
                                          .frames = 5,
                                          .steps = 3,
                                          .seed = 7,
                                          .text_tokens = 7,
                                          .progress = [&](int64_t done, int64_t /*total*/) { steps.push_back(done); }});
  EXPECT_EQ(steps, (std::vector<int64_t>{1, 2, 3}));
  ResidentDenoiser resident(io::Checkpoint(files().model), {.device = "cpu"});
  resident.load_lora("style", files().lora, 0.5, {});
  const h3::Latents expected = run(resident);
  EXPECT_EQ(latents.video, expected.video.floats());
  EXPECT_EQ(latents.audio_shape, expected.audio.shape());
}

}  // namespace
}  // namespace halfbyte::jobs
