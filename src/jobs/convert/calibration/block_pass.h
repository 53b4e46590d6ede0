#pragma once

#include "jobs/convert/calibration/layer_solver.h"
#include "jobs/convert/calibration/subject.h"

namespace halfbyte::jobs {

/// Each sample's rows between two blocks, on the device: in the source model, and in the model as quantised so far.
struct Streams {
  std::vector<Tensor> source;
  std::vector<Tensor> quantised;
};

/// Takes both streams through the subject's loaded block side by side, and solves each layer as they reach it.
void pass_block(Subject& subject, LayerSolver& solver, Streams& streams, const std::function<void()>& poll);

}  // namespace halfbyte::jobs
