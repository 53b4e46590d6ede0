// Runs of a graph beside a captured one: exact or honestly noisy, right or with a mistake.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "verify/graph.h"

namespace halfbyte::jobs::compare {

/// What the lanes over one block share: the captured stages, and results that more than one of them needs.
class Bench {
 public:
  /// The captured stage of a step is named `prefix` + its name. Throws for one of the wrong shape.
  Bench(const Graph& graph, const io::TraceSource& captures, std::string prefix);

  const Graph& graph() const { return graph_; }
  /// Null if it was not captured.
  const io::TraceStage* stage(const std::string& step) const { return captures_.find(prefix_ + step); }
  Tensor captured(const std::string& step);

  /// `compare::compute`, once for the same arguments.
  Tensor compute(Context& ctx, const Step& step, const std::vector<Tensor>& inputs, const Arithmetic& arithmetic,
                 Mistake mistake);
  /// Drops those results, or only the ones after the first `kept`.
  void forget_results(size_t kept = 0) { results_.resize(kept); }
  size_t results() const { return results_.size(); }
  void keep_captured(const std::set<std::string>& steps);

 private:
  struct Result {
    const Context* ctx = nullptr;
    const Step* step = nullptr;
    std::vector<Tensor> inputs;
    Arithmetic arithmetic;
    Mistake mistake = Mistake::none;
    Tensor value;
  };

  const Graph& graph_;
  const io::TraceSource& captures_;
  std::string prefix_;
  std::map<std::string, Tensor> captured_;
  std::vector<Result> results_;
};

struct LanePlan {
  Arithmetic arithmetic{};
  std::set<std::string> fed{};  ///< later steps read the captured value of these
  Mistake mistake = Mistake::none;
  std::set<std::string> mistaken{};  ///< the steps that make it
};

/// Computes steps on demand and keeps them.
class Lane {
 public:
  /// A noisy lane adds, at each step, random error of the size that the arithmetic's dtype and modes explain.
  Lane(Context& ctx, Bench& bench, LanePlan plan, bool is_noisy)
      : ctx_(ctx), bench_(bench), plan_(std::move(plan)), is_noisy_(is_noisy) {}

  Tensor output(const Step& step);
  void keep(const std::set<std::string>& steps);

 private:
  Tensor input(const std::string& name);
  Tensor noisy_linear(const Step& step, Tensor x, Mistake mistake);
  Tensor noisy_output(const Step& step, std::vector<Tensor> inputs, Mistake mistake);
  Tensor perturb(const Tensor& x, double relative, std::string_view seed) const;

  Context& ctx_;
  Bench& bench_;
  LanePlan plan_;
  bool is_noisy_;
  std::map<std::string, Tensor> outputs_;
};

}  // namespace halfbyte::jobs::compare
