#include "jobs/convert/rotation_moments.h"

#include <algorithm>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "io/layer_reader.h"
#include "jobs/convert/learn_rotation.h"
#include "nn/linear.h"
#include "ops/prepare.h"
#include "runtime/language/decoder.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kWindow = 2048;

class MomentRecorder final : public nn::Observer {
 public:
  explicit MomentRecorder(std::map<std::string, Tensor>& by_stage) : by_stage_(by_stage) {}

  bool wants(const std::string& /*stage*/) const override { return false; }
  Tensor observe(Context& /*ctx*/, const std::string& /*stage*/, const Tensor& value) override { return value; }

  std::optional<Recipe> before_layer(Context& ctx, const std::string& stage, const nn::Linear& layer,
                                     const RowSource& x) override {
    if (layer.inputs() % kRotationGroup != 0) return {};
    Tensor& moments = by_stage_[stage];
    if (!moments) moments = empty_moments(layer.inputs());
    add_moments(ctx.download(ops::materialize(ctx, x)).to(DType::f32), moments, ctx.threads());
    return {};
  }

 private:
  std::map<std::string, Tensor>& by_stage_;
};

}  // namespace

RotationMoments::RotationMoments(const io::Checkpoint& checkpoint, const CalibrationText& text, int threads,
                                 const Progress& progress) try {
  runtime::ResidentModel resident(
      checkpoint, {.device = text.device.value_or(""), .precision = "w4a16", .threads = threads}, progress);
  MomentRecorder recorder(by_stage_);
  runtime::Decoder decoder(resident, nn::Probe(recorder));
  const int64_t window = std::min(kWindow, resident.model().max_positions());
  const int64_t total = std::ssize(text.ids);
  for (int64_t done = 0; done < total;) {
    if (decoder.length() == window) decoder.rewind(0);
    const int64_t rows = std::min({decoder.chunk_rows(), window - decoder.length(), total - done});
    std::vector<int32_t> ids(text.ids.begin() + done, text.ids.begin() + done + rows);
    if (decoder.length() == 0) ids[0] = text.opening_id.value_or(ids[0]);
    decoder.feed(ids, rows);
    done += rows;
    if (progress) progress(done, total);
  }
  for (const auto& [stage, moments] : by_stage_) {
    require(io::first_not_finite(moments.data(), DType::f32, moments.size()) < 0, checkpoint.path(), ": the input of ",
            stage, " holds NaN or infinity on the calibration text; `halfbyte inspect --verify` looks for the cause");
  }
} catch (const OutOfMemory& shortage) {
  shortage.advise("--calibration runs the whole model; without it, rotations are learned layer by layer on the CPU");
}

Tensor RotationMoments::moments(const std::string& stage) const {
  const auto found = by_stage_.find(stage);
  return found == by_stage_.end() ? Tensor() : found->second;
}

}  // namespace halfbyte::jobs
