// What Apache TVM's C host code asks of TVM's runtime, done with tvm-ffi and the CUDA driver.
// It is compiled into each library, so it includes little: the C++ library's headers are slow.
#pragma once

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <initializer_list>

// Absent from a library that launches nothing.
extern "C" __attribute__((weak, visibility("hidden"))) const char tld_device_binary[];

#pragma GCC visibility push(hidden)
namespace tld {

enum Option { kCooperative = 1, kDependent = 2 };
enum Slot { kGrid = 0, kBlock = 3, kCluster = 6, kSharedBytes = 9, kSlots = 10 };
constexpr int kMaxDevices = 64;

struct Kernel {
  const char* name;
  const char* kinds;  // of each argument: v as it is, f as a float, m a tensor map
  int slots[kSlots];  // what each of the values after the arguments is
  int options;
  void* handle;
  int64_t shared_allowed[kMaxDevices];
};
extern Kernel kernels[];  // ends with one that has no name

inline int Raise(const char* kind, std::initializer_list<const char*> parts) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, const_cast<const char**>(parts.begin()), parts.size());
  return -1;
}

// The driver

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

template <typename... Arguments>
struct DriverFunction {
  const char* name;
  void* address;

  // Raises an error unless it succeeds.
  bool operator()(Arguments... arguments) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!address && !(driver && (address = dlsym(driver, name)))) {
      Raise("RuntimeError", {name, " needs an NVIDIA driver for CUDA 12 or later"});
      return false;
    }
    int status = reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
    if (status == 0) return true;
    const char* reason = "unknown error";
    reinterpret_cast<int (*)(int, const char**)>(dlsym(driver, "cuGetErrorString"))(status, &reason);
    Raise("RuntimeError", {name, " failed: ", reason ? reason : "unknown error"});
    return false;
  }
};

static DriverFunction<unsigned> Init{"cuInit"};
static DriverFunction<void**, int> RetainContext{"cuDevicePrimaryCtxRetain"};
static DriverFunction<void*> SetContext{"cuCtxSetCurrent"};
static DriverFunction<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>
    LoadLibrary{"cuLibraryLoadData"};
static DriverFunction<void**, void*, const char*> GetKernel{"cuLibraryGetKernel"};
static DriverFunction<int, int, void*, int> SetKernelAttribute{"cuKernelSetAttribute"};
static DriverFunction<const LaunchConfig*, void*, void**, void**> LaunchKernel{"cuLaunchKernelEx"};

static thread_local int current_device;

// Threads that race here at worst do the same work twice.
static int SetDevice(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
  static void* contexts[kMaxDevices];
  int64_t device = args[1].v_int64;
  if (device < 0 || device >= kMaxDevices) return Raise("ValueError", {"no such GPU"});
  if (!contexts[device] && !(Init(0) && RetainContext(&contexts[device], device))) return -1;
  current_device = device;
  return SetContext(contexts[device]) ? 0 : -1;
}

static bool Prepare(Kernel& kernel, int64_t shared_bytes) {
  constexpr int kMaxDynamicSharedBytes = 8;
  static void* library;
  if (!library && !LoadLibrary(&library, tld_device_binary, 0, 0, 0, 0, 0, 0)) return false;
  if (!kernel.handle && !GetKernel(&kernel.handle, library, kernel.name)) return false;
  int64_t& allowed = kernel.shared_allowed[current_device];
  if (shared_bytes <= allowed) return true;
  if (!SetKernelAttribute(kMaxDynamicSharedBytes, shared_bytes, kernel.handle, current_device)) {
    return false;
  }
  allowed = shared_bytes;
  return true;
}

static int Launch(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  constexpr int kCooperativeId = 2, kClusterId = 4, kDependentId = 6;
  Kernel& kernel = *static_cast<Kernel*>(self);
  const int arity = strlen(kernel.kinds);
  unsigned sizes[kSlots] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 0};
  for (int i = arity; i < count; ++i) {
    int slot = kernel.slots[i - arity];
    if (args[i].v_int64 <= 0 && slot != kSharedBytes) return 0;  // an empty tensor
    sizes[slot] = args[i].v_int64;
  }
  if (!Prepare(kernel, sizes[kSharedBytes])) return -1;

  // On a little-endian machine, a narrow integer is at the start of the wide one that holds it.
  void* pointers[arity + 1];
  float floats[arity + 1];
  for (int i = 0; i < arity; ++i) {
    pointers[i] = kernel.kinds[i] == 'm' ? args[i].v_ptr : const_cast<int64_t*>(&args[i].v_int64);
    if (kernel.kinds[i] == 'f') pointers[i] = &(floats[i] = args[i].v_float64);
  }

  LaunchAttribute attributes[3];
  LaunchConfig config{{sizes[kGrid], sizes[kGrid + 1], sizes[kGrid + 2]},
                      {sizes[kBlock], sizes[kBlock + 1], sizes[kBlock + 2]},
                      sizes[kSharedBytes],
                      TVMFFIEnvGetStream(kDLCUDA, current_device),
                      attributes};
  unsigned& used = config.attribute_count;
  const unsigned* cluster = sizes + kCluster;
  if (cluster[0] * cluster[1] * cluster[2] > 1) {
    attributes[used++] = {kClusterId, {cluster[0], cluster[1], cluster[2]}};
  }
  if (kernel.options & kCooperative) attributes[used++] = {kCooperativeId, {1}};
  if (kernel.options & kDependent) attributes[used++] = {kDependentId, {1}};
  return LaunchKernel(&config, kernel.handle, pointers, nullptr) ? 0 : -1;
}

// Scratch buffers

static DLTensor* TensorOf(TVMFFIObjectHandle object) {
  return reinterpret_cast<DLTensor*>(static_cast<char*>(object) + sizeof(TVMFFIObject));
}

struct Scratch {
  void* data;
  TVMFFIObjectHandle tensor;  // which owns the data on a GPU
  Scratch* next;
};
static thread_local Scratch* scratch_in_use;

static void Release(Scratch** link) {
  Scratch* scratch = *link;
  *link = scratch->next;
  scratch->tensor ? void(TVMFFIObjectDecRef(scratch->tensor)) : free(scratch->data);
  free(scratch);
}

// TVM's code frees nothing when it fails.
struct ScratchScope {
  Scratch* const outer = scratch_in_use;
  ~ScratchScope() {
    while (scratch_in_use != outer) Release(&scratch_in_use);
  }
};

// Outputs

inline int64_t FloorDiv(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
inline int64_t FloorMod(int64_t a, int64_t b) { return a - FloorDiv(a, b) * b; }
inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t Max(int64_t a, int64_t b) { return a < b ? b : a; }

static int GlobalFunction(const char* name, TVMFFIObjectHandle* function) {
  TVMFFIByteArray text{name, strlen(name)};
  if (TVMFFIFunctionGetGlobal(&text, function) != 0) return -1;
  return *function ? 0 : Raise("RuntimeError", {"the packed function ", name, " is not registered"});
}

// A call that is given the inputs, then a tensor on whose device the outputs are to be.
// An input of the wrong kind counts as empty here, and is then rejected by TVM's own checks.
template <int kParameters>
class Call {
 public:
  ~Call() {
    for (int i = 0; i < output_count_; ++i) TVMFFIObjectDecRef(outputs_[i].v_obj);
  }

  bool take(const TVMFFIAny* args, int count, std::initializer_list<int> inputs) {
    anchor_ = count == int(inputs.size()) + 1 ? TensorIn(args[count - 1]) : nullptr;
    if (!anchor_) return !Raise("TypeError", {"expected the inputs, then a tensor on their device"});
    for (int parameter : inputs) args_[parameter] = *args++;
    return true;
  }

  int64_t extent(int parameter, int axis) const {
    const DLTensor* tensor = TensorIn(args_[parameter]);
    return tensor && axis < tensor->ndim ? tensor->shape[axis] : 0;
  }

  int64_t integer(int parameter) const {
    return args_[parameter].type_index == kTVMFFIInt ? args_[parameter].v_int64 : 0;
  }

  bool allocate(int parameter, DLDataType dtype, std::initializer_list<int64_t> shape) {
    DLTensor like{nullptr, anchor_->device, int(shape.size()), dtype, const_cast<int64_t*>(shape.begin())};
    TVMFFIAny& output = args_[parameter];
    if (TVMFFIEnvTensorAlloc(&like, &output.v_ptr) != 0) return false;
    output.type_index = kTVMFFITensor;
    outputs_[output_count_++] = output;
    return true;
  }

  int finish(int32_t (*kernel)(void*, void*, int32_t, void*), TVMFFIAny* result) {
    TVMFFIAny ignored{};
    if (kernel(nullptr, args_, kParameters, &ignored) != 0) return -1;
    if (output_count_ == 1) {
      *result = outputs_[--output_count_];
      return 0;
    }
    static TVMFFIObjectHandle make_array;
    if (!make_array && GlobalFunction("ffi.Array", &make_array) != 0) return -1;
    return TVMFFIFunctionCall(make_array, outputs_, output_count_, result);
  }

 private:
  static const DLTensor* TensorIn(const TVMFFIAny& value) {
    if (value.type_index == kTVMFFITensor) return TensorOf(value.v_obj);
    return value.type_index == kTVMFFIDLTensorPtr ? static_cast<DLTensor*>(value.v_ptr) : nullptr;
  }

  TVMFFIAny args_[kParameters] = {}, outputs_[kParameters];
  int output_count_ = 0;
  const DLTensor* anchor_;
};

}  // namespace tld
#pragma GCC visibility pop

extern "C" int TVMBackendGetFuncFromEnv(void*, const char* name, TVMFFIObjectHandle* function) {
  if (strcmp(name, "__tvm_set_device") == 0) {
    return TVMFFIFunctionCreate(nullptr, tld::SetDevice, nullptr, function);
  }
  for (tld::Kernel* kernel = tld::kernels; kernel->name; ++kernel) {
    if (strcmp(name, kernel->name) == 0) {
      return TVMFFIFunctionCreate(kernel, tld::Launch, nullptr, function);
    }
  }
  return tld::GlobalFunction(name, function);
}

// GPU memory comes from the caller's allocator, which reuses it in the order of its stream.
extern "C" void* TVMBackendAllocWorkspace(int device_type, int device, uint64_t bytes, int, int) {
  constexpr int64_t kAlignment = 64;
  int64_t size = (bytes / kAlignment + 1) * kAlignment;
  tld::Scratch scratch{nullptr, nullptr, tld::scratch_in_use};
  if (device_type == kDLCPU) {
    scratch.data = aligned_alloc(kAlignment, size);
  } else {
    DLTensor like{nullptr, {DLDeviceType(device_type), device}, 1, {kDLUInt, 8, 1}, &size};
    if (TVMFFIEnvTensorAlloc(&like, &scratch.tensor) != 0) return nullptr;
    scratch.data = tld::TensorOf(scratch.tensor)->data;
  }
  auto* entry = scratch.data ? static_cast<tld::Scratch*>(malloc(sizeof scratch)) : nullptr;
  if (!entry) {
    tld::Raise("MemoryError", {"cannot allocate a scratch buffer"});
    return nullptr;
  }
  *(tld::scratch_in_use = entry) = scratch;
  return scratch.data;
}

extern "C" int TVMBackendFreeWorkspace(int, int, void* data) {
  tld::Scratch** link = &tld::scratch_in_use;
  while (*link && (*link)->data != data) link = &(*link)->next;
  if (*link) tld::Release(link);
  return 0;
}
