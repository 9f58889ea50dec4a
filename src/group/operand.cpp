#include "group/operand.hpp"

#include "backend/gather.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"

namespace tensorshm::group {
namespace {

Transfer::Number number_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return Transfer::Number::float16;
    case DType::bfloat16:
      return Transfer::Number::bfloat16;
    case DType::float32:
      return Transfer::Number::float32;
    case DType::float64:
      return Transfer::Number::float64;
    case DType::int32:
      return Transfer::Number::int32;
    case DType::int64:
      return Transfer::Number::int64;
    default:
      fail<Unsupported>(
          "all_reduce takes float16, bfloat16, float32, float64, int32 and int64, not {}; convert "
          "it, or use all_gather",
          to_string(dtype));
  }
}

bool is_on(const TensorView& view, Device device) {
  return view.device.kind == device.kind &&
         (view.device.index == device.index || view.device.index == Device::current);
}

}  // namespace

Operand::Operand(const TensorView& view, Device device, Use use)
    : dtype(view.dtype),
      nbytes(static_cast<std::int64_t>(checked_bytes(view))),
      elements(nbytes / element_bytes(dtype)) {
  if (elements > Call::max_elements) {
    fail<InvalidArgument>("{} elements are more than a collective takes; split it", elements);
  }
  job.tensor.word_bytes = 16;
  if (nbytes == 0) return;
  if (!is_on(view, device)) {
    fail<InvalidArgument>("the tensor is on {} and the group on {}; move it there",
                          to_string(view.device), to_string(device));
  }
  for (std::size_t i = 0; i < view.strides.size() && use == Use::write; ++i) {
    if (view.strides[i] == 0 && view.shape[i] > 1) {
      fail<InvalidArgument>("the tensor is expanded, so its elements share memory; pass a copy");
    }
  }
  job.tensor = plan_strided(view);
}

void Operand::prepare_reduction() {
  job.number = number_of(dtype);
  if (std::cmp_less(job.tensor.word_bytes, element_bytes(dtype))) {
    fail<InvalidArgument>("the tensor's address is not aligned to its elements; pass a copy");
  }
}

void Operand::prepare_gathering(std::int64_t part_bytes) {
  job.gather_stride_bytes = part_bytes;
  const std::int64_t bits = job.tensor.word_bytes | part_bytes;
  job.tensor.word_bytes = static_cast<int>(bits & -bits);
}

}  // namespace tensorshm::group
