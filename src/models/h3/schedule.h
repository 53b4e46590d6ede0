#pragma once

#include "models/diffusion_model.h"

namespace halfbyte::models::h3 {

using models::LatentRows;
using models::Poll;
using models::shifted;
using models::Shifts;
using models::Sigmas;

}  // namespace halfbyte::models::h3
