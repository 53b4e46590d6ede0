// All experts of a step are one job for the threads. A pair's sums are those of `Cpu::linear`, which depend neither on
// the rows beside it nor on how the work is split.
#include "kernels/experts.h"

#include <cstring>
#include <span>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/expert_routines.h"

namespace halfbyte::kernels::cpu {
namespace {

constexpr int64_t kTasksPerThread = 8;
/// Enough for a few rows to read several streams of memory.
constexpr int64_t kFewestTaskTiles = 4;
/// Reading a matrix takes about as long as multiplying this many rows by it.
constexpr int64_t kRowsOfReading = 4;

const ExpertRoutines& expert_routines([[maybe_unused]] Context& ctx) {
#ifdef __x86_64__
  if (instruction_set(ctx) == InstructionSet::avx512) return avx512::kExpertRoutines;
  if (instruction_set(ctx) == InstructionSet::avx2) return avx2::kExpertRoutines;
#endif
  return portable::kExpertRoutines;
}

/// Pieces of one expert, joined so that they share the decoding of its weights.
struct Group {
  int32_t expert;
  const QuantMatrix* matrices;
  Range pairs;  ///< places in `ExpertGroups::pairs`
};

std::vector<Group> present_groups(const ExpertGemm& gemm) {
  std::vector<Group> groups;
  for (const ExpertPiece& piece : std::span(gemm.groups.pieces.data<ExpertPiece>(), gemm.groups.pieces.rows())) {
    const QuantMatrix* matrices = &gemm.w.matrices[piece.expert * gemm.w.parts];
    if (piece.count == 0 || !matrices->codes) continue;
    const bool follows = !groups.empty() && groups.back().expert == piece.expert &&
                         groups.back().pairs.end == piece.first &&
                         groups.back().pairs.size() + piece.count <= kMostGemmRows;
    if (!follows) groups.push_back({piece.expert, matrices, {piece.first, piece.first}});
    groups.back().pairs.end += piece.count;
  }
  return groups;
}

struct Task {
  const Group* group;
  int64_t part;
  Range tiles;
};

/// Tasks of about equal length, but never more than one matrix.
std::vector<Task> split(const std::vector<Group>& groups, const ExpertMatrices& w, int64_t threads) {
  const auto cost = [](const Group& group) { return group.pairs.size() + kRowsOfReading; };
  int64_t total = 0;
  for (const Group& group : groups) total += cost(group) * w.parts;
  const int64_t tiles = ceil_div(w.rows, kTileRows);
  std::vector<Task> tasks;
  for (const Group& group : groups) {
    const int64_t runs =
        std::min(ceil_div(cost(group) * kTasksPerThread * threads, total), ceil_div(tiles, kFewestTaskTiles));
    for (int64_t index = 0; index < w.parts * runs; ++index)
      tasks.push_back({&group, index / runs, part_of(tiles, runs, index % runs)});
  }
  return tasks;
}

/// Each group's rows of x, gathered and packed.
class GatheredRows {
 public:
  GatheredRows(Context& ctx, const ExpertGemm& gemm, const std::vector<Group>& groups)
      : method_(method_for(gemm.x.recipe, gemm.w.format)),
        memory_(ctx.empty({gemm.out.rows(), ceil_div(padded_cols(gemm.x.recipe, gemm.x.cols), chunk_cols(method_)),
                           chunk_bytes(method_)},
                          DType::u8)),
        scales_(gemm.x.row_scales ? ctx.empty({gemm.out.rows()}, DType::f32) : Tensor()) {
    const int64_t count = std::ssize(groups);
    for_row_ranges(ctx, count, gemm.out.rows() / count * gemm.x.cols, [&, &simd = routines(ctx)](Range own, int) {
      for (int64_t index = own.begin; index < own.end; ++index) gather(simd, gemm, groups[index]);
    });
  }

  Method method() const { return method_; }
  PackedInput of(const Group& group) const {
    return {method_, memory_.row<std::byte>(group.pairs.begin), group.pairs.size()};
  }
  const float* scales_of(const Group& group) const { return scales_ ? scales_.row<float>(group.pairs.begin) : nullptr; }

 private:
  void gather(const Routines& simd, const ExpertGemm& gemm, const Group& group) const {
    PackedInput target = of(group);
    for (int64_t place = group.pairs.begin; place < group.pairs.end; ++place, target.data += chunk_bytes(method_)) {
      const PreparedRows row = rows_of(gemm.x, gemm.groups.pairs.data<int32_t>()[place] / gemm.pairs_per_row());
      simd.pack_input(row, group.matrices->block_cols, target, {0, 1});
      if (scales_) *scales_.row<float>(place) = *row.row_scales;
    }
  }

  Method method_;
  Tensor memory_;
  Tensor scales_;
};

}  // namespace

void Cpu::expert_gemm(Context& ctx, const ExpertGemm& gemm) const {
  const ExpertMatrices& w = gemm.w;
  // These may differ in format, and each would need its own packing of x.
  if (!is_fp4(w.format)) return Reference::expert_gemm(ctx, gemm);
  const std::vector<Group> groups = present_groups(gemm);
  if (groups.empty()) return;
  const Routines& simd = routines(ctx);
  const GatheredRows x(ctx, gemm, groups);
  note_method(ctx, x.method());
  const std::vector<Task> tasks = split(groups, w, ctx.threads().size());
  const int64_t width = element_bytes(gemm.out.dtype());
  const Scratch scratch(ctx, std::min(gemm.out.rows(), kMostGemmRows) * w.rows);
  ctx.threads().run(std::ssize(tasks), [&](int64_t index, int worker) {
    const auto& [group, part, tiles] = tasks[index];
    CpuGemmArgs args{};
    args.x = x.of(*group);
    args.recipe = gemm.x.recipe;
    args.row_scales = x.scales_of(*group);
    args.w = group->matrices[part].view();
    args.codes = rows_of(group->matrices[part].codes);
    if (w.biases) args.bias = w.biases.row<float>(group->expert) + part * w.rows;
    args.out = {reinterpret_cast<std::byte*>(scratch.of(worker)), w.rows * width, gemm.out.dtype()};
    simd.multiply(args, {0, args.x.rows}, tiles);
    const Range cols{tiles.begin * kTileRows, std::min(tiles.end * kTileRows, w.rows)};
    const Rows out = rows_of(gemm.out, 0, part * w.rows + cols.begin);
    const int32_t* pairs = gemm.groups.pairs.data<int32_t>() + group->pairs.begin;
    for (int64_t row = 0; row < args.x.rows; ++row)
      std::memcpy(out.row(pairs[row]), args.out.row(row) + cols.begin * width, cols.size() * width);
  });
}

void Cpu::expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const {
  const ExpertRoutines& simd = expert_routines(ctx);
  const SwigluArgs args{rows_of(x), rows_of(out), out.cols(), rule.limit, rule.alpha, rule.shift, rule.interleaved};
  for_row_ranges(ctx, x.rows(), x.cols(), [&](Range rows, int /*worker*/) { simd.swiglu(args, rows); });
}

void Cpu::combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                          const Tensor& shared_gate, const Tensor& out) const {
  const ExpertRoutines& simd = expert_routines(ctx);
  const int64_t choices = weights.cols();
  for_row_ranges(ctx, out.rows(), choices * out.cols(), [&](Range rows, int /*worker*/) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      simd.combine_row({rows_of(outputs, row * choices), weights.row<float>(row), choices, shared.row(row),
                        shared_gate ? sigmoid(*shared_gate.row<float>(row)) : 1, out.row(row), out.cols()});
    }
  });
}

}  // namespace halfbyte::kernels::cpu
