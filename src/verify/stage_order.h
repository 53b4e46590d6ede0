// What the families' tables of stages tell about a trace whose model is not known.
#pragma once

#include <vector>

#include "models/stages.h"

namespace halfbyte::verify {

/// Null if it is not among `stages`.
const models::Stage* find_stage(const std::vector<models::Stage>& stages, std::string_view name);
/// N of "blocks.N.fc1", or 0.
int64_t layer_of(std::string_view name);

/// The table that knows most of the trace's names, with the other families' inputs and outputs added.
models::StageTable table_for(const io::TraceSource& trace);

/// First the stages whose order the trace records. Then the inputs, the layers by number with their stages in the
/// table's order, and the outputs. Other names sort as text, with numbers by value.
std::vector<const io::TraceStage*> execution_order(const io::TraceSource& trace, const models::StageTable& table);

}  // namespace halfbyte::verify
