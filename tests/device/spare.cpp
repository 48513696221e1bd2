// The parts of the device "spare" that Python cannot supply: an allocator, views, and a kernel for
// every other operator. See spare.py.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // far fewer headers to compile
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <thread>

namespace {
using at::IntArrayRef;
using at::Tensor;
using std::optional;

const c10::Device kDevice(c10::kPrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
const auto kMainThread = std::this_thread::get_id();
std::atomic<int64_t> reads{0}, threaded_writes{0}, lazy_copies{0};
optional<at::Generator> generator;

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, &c10::free_cpu, kDevice};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    ++lazy_copies;
    default_copy_data(target, source, bytes);
  }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  static c10::Stream only() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  // Autograd orders its work by events. Here all work is done when its call returns.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

at::ScalarType supported(optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(c10::dtype_or_default(dtype) != at::kDouble, "spare has no float64");
  return c10::dtype_or_default(dtype);
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, supported(dtype));
}

// A CPU tensor on the same memory.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

thread_local bool in_kernel = false;

Tensor copy(const Tensor& source, const Tensor& target, bool) {
  reads += !in_kernel && target.is_cpu();
  threaded_writes += !in_kernel && source.is_cpu() && std::this_thread::get_id() != kMainThread;
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

at::Scalar item(const Tensor& tensor) {
  ++reads;
  return on_host(tensor).item();
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, at::Storage storage) {
  const int64_t count = storage.nbytes() / tensor.element_size();
  return set_storage(tensor, std::move(storage), 0, {count}, {});
}

// It keeps no values: torch resizes only outputs that it is about to write.
const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size || format) {
    Tensor fresh = empty(size, tensor.scalar_type(), {}, {}, {}, format), same = tensor;
    set_storage(same, fresh.storage(), 0, size, fresh.strides());
  }
  return tensor;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  return copy(source, resize(target, source.sizes(), {}), false);
}

// As on CUDA, only scalars and the indices in `x[indices]` may come from the CPU.
void refuse_cpu_operands(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  for (const auto& argument : arguments) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const auto& tensor : tensors) {
      TORCH_CHECK(!(tensor.defined() && tensor.is_cpu() && tensor.dim()),
                  "Expected all tensors to be on the same device, but ", op.schema().name(),
                  " got spare:0 and cpu");
    }
  }
}

void swap_states(at::Generator first, at::Generator second) {
  Tensor state = first.get_state();
  first.set_state(second.get_state());
  second.set_state(state);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_cpu_operands(op, torch::jit::last(*stack, op.schema().arguments().size()));
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_states(*generator, at::detail::getDefaultCPUGenerator());
  auto undo = c10::make_scope_exit([draws, before = std::exchange(in_kernel, true)] {
    in_kernel = before;
    if (draws) swap_states(*generator, at::detail::getDefaultCPUGenerator());
  });
  at::native::cpu_fallback(op, stack);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(spare, library) {
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("use_generator", [](at::Generator given) { generator = given; });
  library.def("lazy_copies", [] { return lazy_copies.load(); });
  library.def("reads", [] { return reads.load(); });
  library.def("threaded_writes", [] { return threaded_writes.load(); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
}
}  // namespace
