#include "jobs/h3/train/block_trainer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "models/h3/denoiser.h"
#include "nn/loss.h"

namespace halfbyte::jobs {
namespace {

constexpr std::array<std::string_view, 3> kBands{"to_q", "to_k", "to_v"};

int64_t rank_of(const BlockProblem& problem) {
  require(!problem.pairs.empty() && problem.pairs[0].a.rows() > 0, "there is no LoRA pair to train");
  return problem.pairs[0].a.rows();
}

std::vector<h3::LoraTarget> targets_of(const h3::Reader& model, const BlockProblem& problem) {
  require_block(model, problem.block);
  const h3::Config& config = model.config();
  const Shape rows{problem.adaln_rows.size(), config.hidden};
  require(problem.hidden.shape() == rows, "hidden is ", problem.hidden.shape(), ", but this block takes ", rows);
  std::vector<h3::LoraTarget> targets;
  for (const BlockProblem::Pair& pair : problem.pairs) {
    const int64_t band = std::find(kBands.begin(), kBands.end(), pair.target) - kBands.begin();
    require(band < std::ssize(kBands), "unknown target '", pair.target, "': expected one of to_q, to_k, to_v");
    const Shape a{rank_of(problem), config.hidden};
    const Shape b{config.inner(), rank_of(problem)};
    require(pair.a.shape() == a && pair.b.shape() == b, "the factors of ", pair.target, " are ", pair.a.shape(),
            " and ", pair.b.shape(), ", but must be ", a, " and ", b);
    targets.push_back({problem.block, 0, {band * config.inner(), (band + 1) * config.inner()}});
  }
  return targets;
}

std::vector<int32_t> whole_numbers(const Tensor& values) {
  std::vector<int32_t> numbers;
  for (const float value : values.floats()) {
    require(std::abs(value) < 1e9F, "there is no AdaLN row ", value);
    numbers.push_back(static_cast<int32_t>(value));
  }
  return numbers;
}

}  // namespace

void require_block(const h3::Reader& model, int64_t index) {
  const std::string& path = model.checkpoint().path();
  require(index >= 0 && index < model.config().blocks, path, " has no block ", index, ": its last is ",
          model.config().blocks - 1);
  std::string missing;
  for (const auto& [name, module] : model.modules()) {
    if (name.starts_with(h3::block_prefix(index)) && !model.has(module))
      missing += cat(missing.empty() ? "" : ", ", model.stored_names(module)[0]);
  }
  require(missing.empty(), path, " lacks these parts of block ", index, ": ", missing);
}

BlockTrainer::BlockTrainer(h3::Model& model, const BlockProblem& problem)
    : model_(model),
      block_(problem.block),
      hidden_(problem.hidden.to(model.context().dtype())),
      lora_(model, targets_of(model.reader(), problem), rank_of(problem),
            problem.scale * static_cast<double>(rank_of(problem))),
      inputs_(h3::block_inputs(model, block_, problem.positions, problem.time_embedding,
                               whole_numbers(problem.adaln_rows))),
      optimizer_(lora_.split(lora_.values()), problem.optimizer) {
  for (size_t index = 0; index < problem.pairs.size(); ++index) {
    copy(problem.pairs[index].a, lora_.factors(lora_.values(), index).down);
    copy(problem.pairs[index].b, lora_.factors(lora_.values(), index).up);
  }
  model.block(block_);
}

BlockTrainer::Result BlockTrainer::differentiate() {
  Context& ctx = model_.context();
  lora_.send_values();
  const h3::Block block = model_.block(block_);
  const h3::KeptStages kept{ctx.upload(hidden_), h3::room_for_attention(ctx, model_.config(), hidden_.rows())};
  const Tensor out = ctx.download(block.forward_keeping(ctx, kept, inputs_)).to(DType::f32);
  const nn::Loss loss = nn::mean_squared_error(out, hidden_.to(DType::f32));
  const Tensor dx = block.backward(ctx, kept, inputs_, ctx.upload(loss.gradient.to(ctx.dtype())), lora_.sums()[block_]);
  lora_.collect_gradients();
  return {out, loss.value, ctx.download(dx).to(DType::f32)};
}

double BlockTrainer::update() { return optimizer_.step(lora_.split(lora_.gradients())); }

}  // namespace halfbyte::jobs
