// Stands in for the CUDA driver and for torch's allocator, and prints what is asked of them.
#include <cuda.h>
#include <dlpack/dlpack.h>
#include <stdio.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), CUDA_SUCCESS)

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)(100L + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return SAY("context of device %ld\n", (long)context - 100);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  *library = (CUlibrary)code;
  return memcmp(code, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char* name) {
  *kernel = (CUkernel)name;
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel, CUdevice on) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return SAY("%s may use %d bytes on device %d\n", (char*)kernel, value, on);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  if (strcmp((char*)kernel, "two_outputs_kernel_1") == 0) return CUDA_ERROR_LAUNCH_FAILED;
  return SAY("%s <<<%u, %u, %u>>> in stream %ld\n", (char*)kernel,
             config->gridDimX * config->gridDimY * config->gridDimZ,
             config->blockDimX * config->blockDimY * config->blockDimZ, config->sharedMemBytes,
             (long)config->hStream);
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "made to fail";
  return CUDA_SUCCESS;
}

extern "C" int allocate(DLTensor* like, DLManagedTensorVersioned** out, void*, void*) {
  static int64_t size, stride = 1;
  static DLManagedTensorVersioned tensor;
  size = like->shape[0];
  tensor = {{DLPACK_MAJOR_VERSION, 0}, nullptr, [](DLManagedTensorVersioned*) { SAY("free\n"); }};
  tensor.dl_tensor = {&tensor, like->device, 1, like->dtype, &size, &stride};
  *out = &tensor;
  return SAY("allocate %ld bytes on device %d\n", size, like->device.device_id);
}
