// Gives a CPU build of torch two "cuda" devices, whose memory is the host's and whose kernels are the CPU's.
// The dispatcher, autocast and the autograd engine, with its device threads, are torch's own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <atomic>
#include <unordered_map>

#include "cache.h"

namespace {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Stream;

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr DeviceIndex DEVICES = 2;  // They share one pool of memory and one random generator.
constexpr int64_t GRAIN = 512;      // CUDA's allocator rounds every request up to this.

// Python reads and writes these, through native.py.
struct Stats {
  std::atomic<int64_t> used, peak, cap;  // bytes
  std::atomic<int64_t> fail_in;          // counts allocations down to one that is refused; 0 for none
  std::atomic<int64_t> allocations, refusals, launches, waits;
  std::atomic<int64_t> wait_mode;        // as in torch.cuda.set_sync_debug_mode
  std::atomic<int64_t> picoseconds;      // the time on paper, for the card below
  std::atomic<int64_t> crossed;          // bytes that went to or from the host
  std::atomic<int64_t> caching;          // whether new tensors come from `cache`, and so can leave fragments
} stats;

// On paper, a kernel takes the longer of its arithmetic and its memory traffic. The link is PCIe 4, from pinned memory.
constexpr double FLOPS = 40e12, MEMORY = 1000e9, LINK = 25e9;

Cache& cache = *new Cache;  // never deleted, since tensors may outlive it
std::atomic<int64_t> uncached;  // the bytes in use that didn't come from it

thread_local DeviceIndex current = 0;

void wait_for_device() {
  stats.waits++;
  TORCH_CHECK(stats.wait_mode != 2, "called a synchronizing CUDA operation");
  if (stats.wait_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// ---- Devices and memory

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  Device getDevice() const override { return {CUDA, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }
};

struct Pool final : c10::Allocator {
  struct Block {
    void* data;
    int64_t size;
    Cache::Span* span;
  };

  c10::DataPtr allocate(size_t bytes) override {
    int64_t grain = stats.caching ? GRAIN / 64 : GRAIN, size = (bytes + grain - 1) / grain * grain;
    stats.allocations += size > 0;
    bool refused = size && stats.fail_in > 0 && --stats.fail_in == 0;
    Cache::Span* span = size && stats.caching && !refused ? cache.take(size, stats.cap - uncached) : nullptr;
    refused |= size && (stats.caching ? !span : size > stats.cap - stats.used);
    stats.refusals += refused;
    TORCH_CHECK_WITH(OutOfMemoryError, !refused, "CUDA out of memory. Tried to allocate ", size,
                     " bytes. GPU 0 is full.");
    auto* block = new Block{c10::alloc_cpu(size), span ? span->size : size, span};
    stats.peak = std::max<int64_t>(stats.peak, stats.used += block->size);
    if (!span) uncached += size;
    return {block->data, block, release, {CUDA, current}};
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    stats.used -= block->size;
    if (block->span) cache.give_back(block->span);
    else uncached -= block->size;
    c10::free_cpu(block->data);
    delete block;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pool;

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(size, stride, &pool, DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(size, &pool, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

// ---- Random numbers. CPU kernels draw from the host's generator, so the device's state is swapped into it.

at::Generator& generator() {
  static auto own = at::detail::createCPUGenerator(0);
  return own;
}

void swap_generators() {
  auto host = at::detail::getDefaultCPUGenerator();
  auto state = host.get_state();
  host.set_state(generator().get_state());
  generator().set_state(state);
}

// ---- Kernels

// The same memory as a CPU tensor. That keeps it alive, since gloo goes on using it in the background.
Tensor on_host(const Tensor& tensor) {
  auto& storage = tensor.storage();
  auto let_go = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr memory(storage.mutable_data(), new c10::Storage(storage), let_go, at::kCPU);
  c10::Storage alias({}, storage.nbytes(), std::move(memory), c10::GetAllocator(at::kCPU), /*resizable=*/true);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(alias), DispatchKeySet(DispatchKey::CPU),
                                                       tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

// `value` with `change` applied to each tensor in it.
template <class F>
c10::IValue map(const c10::IValue& value, F&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map(list.get(i), change));
  return list;
}

bool among(const std::string& name, std::initializer_list<const char*> starts) {
  return std::any_of(starts.begin(), starts.end(),
                     [&](auto start) { return name.starts_with(std::string("aten::") + start); });
}

// The arguments of one call, lent to the host.
struct Loan {
  std::unordered_map<c10::TensorImpl*, std::pair<Tensor, Tensor>> pairs;  // (device's, host's), by the host's
  std::optional<Device> device, other;  // `other` is a second device among the arguments
  int64_t made = 0;                     // the bytes of the new results

  Loan(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
    bool copies = schema.name() == "aten::copy_";
    for (auto value = stack.end() - schema.arguments().size(); value != stack.end(); ++value) {
      if (value->isDevice() && value->toDevice().is_cuda()) {
        device = value->toDevice();
        *value = Device(at::kCPU);
      }
      *value = map(*value, [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) {
          if (tensor.dim() > 0 || copies) other = tensor.device();  // a 0-dim CPU tensor is a plain number
          return tensor;
        }
        if (!device) device = tensor.device();
        if (tensor.device() != device) other = tensor.device();
        auto host = on_host(tensor);
        pairs[host.unsafeGetTensorImpl()] = {tensor, host};
        return host;
      });
    }
  }

  // An out= argument may have been resized.
  void follow_resizing() {
    for (auto& [_, pair] : pairs) {
      auto& [tensor, host] = pair;
      if (host.storage().data() != tensor.storage().data()) {
        tensor.storage().set_data_ptr_noswap(pool.clone(host.storage().data(), host.storage().nbytes()));
        tensor.storage().set_nbytes(host.storage().nbytes());
      }
      if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  // The device's tensor for a result. A new one is allocated, unless the result `is_argument`.
  Tensor give_back(const Tensor& host, bool is_argument) {
    if (auto found = pairs.find(host.unsafeGetTensorImpl()); found != pairs.end()) return found->second.first;
    if (is_argument) return host;
    auto tensor = empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, {}, {});
    if (tensor.numel()) std::memcpy(tensor.mutable_data_ptr(), host.const_data_ptr(), tensor.storage().nbytes());
    made += tensor.nbytes();
    return tensor;
  }
};

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  auto swap_back = c10::make_scope_exit([&] {
    if (draws) swap_generators();
  });
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

double arithmetic_of(const std::string& name, c10::ArrayRef<c10::IValue> args) {
  if (name == "aten::convolution" || name == "aten::convolution_backward") {
    int is_backward = name != "aten::convolution";
    auto own = args.slice(is_backward);  // the backward kernel takes a gradient first
    auto &input = own[0].toTensor(), &weight = own[1].toTensor();
    double count = 2.0 * input.numel() * weight.numel() / input.size(1);
    if (!own[6].toBool())  // not transposed
      for (auto stride : own[3].toIntVector()) count /= stride;
    return is_backward ? count * (own[9].toBoolList().get(0) + own[9].toBoolList().get(1)) : count;
  }
  bool adds = name == "aten::addmm" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return 0;
  return 2.0 * args[adds].toTensor().numel() * args[adds + 1].toTensor().size(-1);
}

// Every CUDA kernel. Its results are allocated after it has run, so a refusal comes after its side effects.
void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  if (name == "aten::record_stream") return torch::jit::drop(*stack, schema.arguments().size());
  auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((alias && !alias->isWrite()) || among(name, {"resize_", "set_", "is_set_to"})) {  // only metadata
    c10::OptionalDeviceGuard on(torch::jit::peek(*stack, 0, schema.arguments().size()).toTensor().device());
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  Loan loan(schema, *stack);
  TORCH_CHECK(!loan.other || among(name, {"copy_", "index", "_index_put", "_foreach"}),
              "Expected all tensors to be on the same device, but found at least two devices, ", *loan.device,
              " and ", *loan.other, "!");
  stats.launches++;
  bool non_blocking = name == "aten::copy_" && stack->back().toBool();
  if (among(name, {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique", "unique"}) ||
      (loan.other && loan.other->is_cpu() && !non_blocking))
    wait_for_device();

  double arithmetic = arithmetic_of(name, torch::jit::last(*stack, schema.arguments().size()));
  call_on_host(op, stack);

  c10::OptionalDeviceGuard on(loan.device);
  loan.follow_resizing();
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value)
    *value = map(*value, [&](const Tensor& host) { return loan.give_back(host, alias != nullptr); });

  // A parked tensor's bytes are the host's, so they cross the link whenever a kernel touches them.
  double near = loan.made, far = 0;
  bool crosses = name == "aten::copy_" && loan.other && loan.other->is_cpu();
  for (auto& [_, pair] : loan.pairs) {
    bool is_ours = pair.first.storage().data_ptr().get_deleter() == Pool::release;
    (is_ours && !crosses ? near : far) += std::min(pair.second.nbytes(), pair.second.storage().nbytes());
  }
  stats.crossed += far;
  stats.picoseconds += 1e12 * std::max({arithmetic / FLOPS, near / MEMORY, far / LINK});
}

// A collective goes to gloo, as one on CPU tensors.
void communicate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Loan loan(op.schema(), *stack);
  call_on_host(op, stack);
  for (auto value = stack->end() - op.schema().returns().size(); value != stack->end(); ++value)
    *value = map(*value, [&](const Tensor& host) { return loan.give_back(host, true); });
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {
struct NoTimer final : Timer {  // DDP's logger insists on one
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);
}  // namespace c10d

extern "C" {
void* standin_stats() { return &stats; }
int64_t standin_reserved() { return cache.reserved + uncached; }
int64_t standin_flushes() { return cache.flushes; }
void standin_empty_cache() { cache.empty(); }
int standin_devices() { return DEVICES; }

// Sets this thread's device, unless `index` is negative, and returns it.
int standin_device(int index) { return index < 0 ? current : current = index; }

void standin_rng(void* state, bool set) {
  auto own = generator().get_state();
  if (!set) return (void)std::memcpy(state, own.const_data_ptr(), own.numel());
  std::memcpy(own.mutable_data_ptr(), state, own.numel());
  generator().set_state(own);
}

// False if the allocator refused.
bool standin_resize(c10::StorageImpl* storage, int64_t bytes) try {
  c10::DeviceGuard on(storage->device());
  auto fresh = pool.allocate(bytes);
  if (auto kept = std::min<int64_t>(bytes, storage->nbytes())) std::memcpy(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

void standin_install() {
  using torch::CppFunction;
  static c10::impl::DeviceGuardImplRegistrar guard(CUDA, new Guard());
  c10::SetAllocator(CUDA, &pool, 1);
  auto kernels_of = [](const char* space) {  // never deleted, since that would remove them
    return new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  };
  kernels_of("_")->fallback(CppFunction::makeFromBoxedFunction<&launch>());
  auto *aten = kernels_of("aten"), *c10d = kernels_of("c10d");
  aten->impl("empty.memory_format", empty).impl("empty_strided", empty_strided);

  c10::WarningHandler* usual = c10::WarningUtils::get_warning_handler();
  struct Quiet final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;  // torch warns that the collectives' kernels are replaced
  c10::WarningUtils::set_warning_handler(&quiet);
  for (auto& op : c10::Dispatcher::singleton().getAllOpNames()) {
    // torch would take these apart before they reach the fallback. On a GPU each is one launch.
    bool whole = among(op.name, {"_foreach_", "_fused_adam", "_fused_sgd"}) || op.name == "aten::copy_" ||
                 op.name == "aten::convolution" || op.name == "aten::convolution_backward";
    if (whole && op.overload_name.find("out") == std::string::npos && op.name != "aten::_foreach_mm")
      aten->impl(c10::toString(op).c_str(), CppFunction::makeFromBoxedFunction<&launch>());
    if (op.name.starts_with("c10d::"))
      c10d->impl(c10::toString(op).c_str(), CppFunction::makeFromBoxedFunction<&communicate>());
  }
  c10::WarningUtils::set_warning_handler(usual);
}
}
