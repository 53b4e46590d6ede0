// Attention's operands for tests.
#pragma once

#include "selftest/operands.h"
#include "support/support.h"

namespace halfbyte::test {

using selftest::random_transform;
using selftest::split_heads;

}  // namespace halfbyte::test
