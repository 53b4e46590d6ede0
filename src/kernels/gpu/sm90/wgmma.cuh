// Warpgroup MMAs. Each starts d[64, N] = a[64, 32 bytes] b[N, 32 bytes]^T, plus d if `adds`, and returns at once.
#pragma once

#include "kernels/gpu/sm80/sums.cuh"
#include "kernels/gpu/sm90/pipeline.cuh"

namespace halfbyte::kernels::sm90 {

/// MMAs that cover the width of one box.
constexpr int kStepsPerBox = kBoxBytes / 32;

using sm80::Sums;  // warp w of the group holds rows 16w to 16w + 15 of d

/// Describes swizzled boxes from `shared` on. Only an operand that is read transposed spans boxes, `box_bytes` apart.
__device__ __forceinline__ uint64_t describe(const void* shared, uint32_t box_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{8 * kBoxBytes / 16} << 32;
  return kSwizzle128 | kEightRows | (box_bytes / 16 << 16 | (shared_address(shared) & 0x3FFFF) / 16);
}

/// The description of the same operand, `bytes` further on.
__device__ __forceinline__ uint64_t advance(uint64_t description, uint32_t bytes) {
  return (description & 0xFFFFFFFF00000000ULL) | (static_cast<uint32_t>(description) + bytes / 16);
}

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define HB_SUMS_4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define HB_SUMS_16(c, i) HB_SUMS_4(c, i), HB_SUMS_4(c, (i) + 4), HB_SUMS_4(c, (i) + 8), HB_SUMS_4(c, (i) + 12)
#define HB_SUMS_32(c, i) HB_SUMS_16(c, i), HB_SUMS_16(c, (i) + 16)
#define HB_SUMS_64(c, i) HB_SUMS_32(c, i), HB_SUMS_32(c, (i) + 32)
#define HB_SUMS_128(c, i) HB_SUMS_64(c, i), HB_SUMS_64(c, (i) + 64)
#define HB_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HB_NAMES_32 HB_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HB_NAMES_48 HB_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define HB_NAMES_64 HB_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HB_NAMES_80 HB_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define HB_NAMES_96 HB_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HB_NAMES_112 \
  HB_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define HB_NAMES_128 \
  HB_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define HB_WGMMA(kind, sums, operands, adds, flags)                                                                  \
  "{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds ", 0;\nwgmma.mma_async.sync.aligned." kind " {" sums "}, " operands \
  ", adds" flags ";\n}"

__device__ __forceinline__ void mma_bf16(Sums<float, 256>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n256k16.f32.bf16.bf16", HB_NAMES_128, "%128, %129", "%130", ", 1, 1, 0, 0")
               : HB_SUMS_128("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 128>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k16.f32.bf16.bf16", HB_NAMES_64, "%64, %65", "%66", ", 1, 1, 0, 0")
               : HB_SUMS_64("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

/// a is stored as [16, 64] and b as [16, N].
__device__ __forceinline__ void mma_bf16_both_transposed(Sums<float, 128>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k16.f32.bf16.bf16", HB_NAMES_64, "%64, %65", "%66", ", 1, 1, 1, 1")
               : HB_SUMS_64("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

/// b is stored transposed, as [16, N].
__device__ __forceinline__ void mma_bf16_transposed(Sums<float, 128>& d, const uint32_t (&a)[4], uint64_t b,
                                                    bool adds) {
  asm volatile(HB_WGMMA("m64n128k16.f32.bf16.bf16", HB_NAMES_64, "{%64, %65, %66, %67}, %68", "%69", ", 1, 1, 1")
               : HB_SUMS_64("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16_transposed(Sums<float, 64>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n64k16.f32.bf16.bf16", HB_NAMES_32, "{%32, %33, %34, %35}, %36", "%37", ", 1, 1, 1")
               : HB_SUMS_32("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16_transposed(Sums<float, 256>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n256k16.f32.bf16.bf16", HB_NAMES_128, "%128, %129", "%130", ", 1, 1, 0, 1")
               : HB_SUMS_128("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 8>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n8k16.f32.bf16.bf16", "%0, %1, %2, %3", "%4, %5", "%6", ", 1, 1, 0, 0")
               : HB_SUMS_4("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 64>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n64k16.f32.bf16.bf16", HB_NAMES_32, "%32, %33", "%34", ", 1, 1, 0, 0")
               : HB_SUMS_32("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 64>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n64k16.f32.bf16.bf16", HB_NAMES_32, "{%32, %33, %34, %35}, %36", "%37", ", 1, 1, 0")
               : HB_SUMS_32("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 32>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n32k16.f32.bf16.bf16", HB_NAMES_16, "{%16, %17, %18, %19}, %20", "%21", ", 1, 1, 0")
               : HB_SUMS_16("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_bf16(Sums<float, 128>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k16.f32.bf16.bf16", HB_NAMES_64, "{%64, %65, %66, %67}, %68", "%69", ", 1, 1, 0")
               : HB_SUMS_64("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_int8(Sums<int32_t, 256>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n256k32.s32.s8.s8", HB_NAMES_128, "%128, %129", "%130", "")
               : HB_SUMS_128("+r", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_int8(Sums<int32_t, 128>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k32.s32.s8.s8", HB_NAMES_64, "%64, %65", "%66", "")
               : HB_SUMS_64("+r", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

/// The tensor core keeps about 14 bits of an E4M3 sum and truncates the rest, so long sums must leave it often.
__device__ __forceinline__ void mma_e4m3(Sums<float, 128>& d, uint64_t a, uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k32.f32.e4m3.e4m3", HB_NAMES_64, "%64, %65", "%66", ", 1, 1")
               : HB_SUMS_64("+f", 0)
               : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 128>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n128k32.f32.e4m3.e4m3", HB_NAMES_64, "{%64, %65, %66, %67}, %68", "%69", ", 1, 1")
               : HB_SUMS_64("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 8>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n8k32.f32.e4m3.e4m3", "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", "%9", ", 1, 1")
               : HB_SUMS_4("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 16>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(
      HB_WGMMA("m64n16k32.f32.e4m3.e4m3", "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12", "%13", ", 1, 1")
      : HB_SUMS_4("+f", 0), HB_SUMS_4("+f", 4)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 32>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n32k32.f32.e4m3.e4m3", HB_NAMES_16, "{%16, %17, %18, %19}, %20", "%21", ", 1, 1")
               : HB_SUMS_16("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 64>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n64k32.f32.e4m3.e4m3", HB_NAMES_32, "{%32, %33, %34, %35}, %36", "%37", ", 1, 1")
               : HB_SUMS_32("+f", 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void mma_e4m3(Sums<float, 192>& d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  asm volatile(HB_WGMMA("m64n192k32.f32.e4m3.e4m3", HB_NAMES_96, "{%96, %97, %98, %99}, %100", "%101", ", 1, 1")
               : HB_SUMS_64("+f", 0), HB_SUMS_32("+f", 64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
}

#undef HB_SUMS_4
#undef HB_SUMS_16
#undef HB_SUMS_32
#undef HB_SUMS_64
#undef HB_SUMS_128
#undef HB_NAMES_16
#undef HB_NAMES_32
#undef HB_NAMES_48
#undef HB_NAMES_64
#undef HB_NAMES_80
#undef HB_NAMES_96
#undef HB_NAMES_112
#undef HB_NAMES_128
#undef HB_WGMMA

}  // namespace halfbyte::kernels::sm90
