"""Calls the libraries of bound.py and of two_outputs, on the stand-in driver's second GPU."""
import ctypes
import sys

sys.modules["torch"] = None
import numpy
import tvm_ffi

driver = ctypes.CDLL("./libcuda.so.1")
ffi = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())
ffi.TVMFFIEnvSetDLPackManagedTensorAllocator(driver.allocate, 1, None)
ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p


def tensor(*shape, dtype="float32"):
    capsule = numpy.zeros(shape, dtype).__dlpack__()
    address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    (ctypes.c_int * 2).from_address(address + 8)[:] = (2, 1)  # CUDA, device 1
    return tvm_ffi.from_dlpack(capsule)


modules = [tvm_ffi.load_module(path) for path in sys.argv[1:]]
squares, flip, two_outputs = (module["main"] for module in modules)
with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 77):
    squares(tensor(300), tensor(300))
    flip(tensor(16384), tensor(16384))
    try:
        two_outputs(tensor(4), 0.5, 3, tensor(2, 2), tensor(3, dtype="int64"))
    except RuntimeError as error:
        print(error)
