// Attention's operands for tests.
#pragma once

#include "jobs/synth/operands.h"
#include "support/support.h"

namespace halfbyte::test {

using jobs::random_transform;
using jobs::split_heads;

}  // namespace halfbyte::test
