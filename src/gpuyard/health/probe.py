"""Runs a small kernel on each GPU and prints a digest of its output, without knowing the right one.

This file is sent to the host and run by its own Python, so it keeps to 3.6 and the standard library.

usage: probe.py [--memory] [--root=FOLDER] SEED (cuda|opencl ADDRESS UUID)...

--memory also tests the GPU's free memory. --root is where the host's root folder is mounted in a pod.
"""

import ctypes
import hashlib
import json
import os
import select
import signal
import sys
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any, Callable, Dict, List, Union

WORDS = 1 << 16
MULTIPLIER = 1664525
BLOCK = 256
DEADLINE_S = 120

_CHUNK_BYTES = 256 << 20
# A GPU that shares the host's memory must not use that up.
_MOST_SHARED_BYTES = 1 << 30

Outcome = Dict[str, Any]

# stir sets word i, x, to y ^ (y >> 15), where y = x * MULTIPLIER + i.
# pattern sets word i to (i * MULTIPLIER + salt) ^ flip or, with `checks`, counts the words that differ.
# spin repeats x = x * x - 1.9, which is chaotic, so that one wrong bit changes the result.
# The driver compiles PTX for whatever GPU it has, so the host needs no CUDA toolkit.
PTX = """
.version 6.0
.target sm_30
.address_size 64
.visible .entry stir(.param .u64 words) {
    FIND_WORD
    ld.global.u32 %x, [%place];
    mad.lo.u32 %y, %x, MULTIPLIER, %index;
    shr.u32 %x, %y, 15;
    xor.b32 %y, %y, %x;
    st.global.u32 [%place], %y;
    ret;
}
.visible .entry pattern(
    .param .u64 words, .param .u64 errors, .param .u32 salt, .param .u32 flip, .param .u32 checks
) {
    .reg .pred %writes, %agrees;
    FIND_WORD
    ld.param.u32 %x, [salt];
    mad.lo.u32 %y, %index, MULTIPLIER, %x;
    ld.param.u32 %x, [flip];
    xor.b32 %y, %y, %x;
    ld.param.u32 %x, [checks];
    setp.eq.u32 %writes, %x, 0;
    @%writes st.global.u32 [%place], %y;
    @%writes ret;
    ld.global.u32 %x, [%place];
    setp.eq.u32 %agrees, %x, %y;
    @%agrees ret;
    ld.param.u64 %base, [errors];
    cvta.to.global.u64 %base, %base;
    red.global.add.u32 [%base], 1;
    ret;
}
.visible .entry spin(.param .u64 words, .param .u32 rounds) {
    .reg .f32 %value;
    .reg .pred %goes_on;
    FIND_WORD
    and.b32 %x, %index, 1023;
    cvt.rn.f32.u32 %value, %x;
    mul.f32 %value, %value, 0f3A800000;
    ld.param.u32 %y, [rounds];
again:
    fma.rn.f32 %value, %value, %value, 0fBFF33333;
    sub.u32 %y, %y, 1;
    setp.ne.u32 %goes_on, %y, 0;
    @%goes_on bra again;
    st.global.f32 [%place], %value;
    ret;
}
""".replace(
    "FIND_WORD",
    """.reg .u32 %block, %width, %thread, %index, %x, %y;
    .reg .u64 %base, %offset, %place;
    ld.param.u64 %base, [words];
    cvta.to.global.u64 %base, %base;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %place, %base, %offset;""",
).replace("MULTIPLIER", str(MULTIPLIER))
OPENCL_C = """
kernel void stir(global uint *words) {
    uint i = get_global_id(0), y = words[i] * MULTIPLIERu + i;
    words[i] = y ^ (y >> 15);
}
kernel void pattern(global uint *words, global uint *errors, uint salt, uint flip, uint checks) {
    uint i = get_global_id(0), y = (i * MULTIPLIERu + salt) ^ flip;
    if (!checks) words[i] = y;
    else if (words[i] != y) atomic_inc(errors);
}
kernel void spin(global float *words, uint rounds) {
    float value = (get_global_id(0) & 1023) / 1024.0f;
    while (rounds--) value = fma(value, value, -1.9f);
    words[get_global_id(0)] = value;
}
""".replace("MULTIPLIER", str(MULTIPLIER))

CL_GPUS = 4
_CL_GLOBAL_MEM_SIZE = 0x101F
_CL_HOST_UNIFIED_MEMORY = 0x1035
_CL_PCI_BUS_INFO = 0x410F
_CL_TOPOLOGY_AMD = 0x4037
_CU_INTEGRATED = 18


class NotRunError(Exception):
    """There is nothing here to run a kernel with."""


def input_words(seed: str) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(4 * WORDS)


def _load(name: str, remedy: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise NotRunError(f"{name} can't be loaded; {remedy}") from None


class CudaDevice:
    def __init__(self, address: str, uuid: str) -> None:
        # A process sees only one MIG device.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if uuid:
            os.environ["CUDA_VISIBLE_DEVICES"] = uuid
        self._library = _load("libcuda.so.1", "install the driver's compute libraries")
        self.handle, self.context, self._module = c_int(), c_void_p(), c_void_p()
        self.call("cuInit", 0)
        if uuid:
            self.call("cuDeviceGet", byref(self.handle), 0)
        else:
            self.call("cuDeviceGetByPCIBusId", byref(self.handle), address.encode())
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), self.handle)
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuModuleLoadData", byref(self._module), PTX.encode())

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"{function} failed with error {status} ({(name.value or b'').decode()})")

    def spare_bytes(self) -> int:
        free, total, is_shared = c_size_t(), c_size_t(), c_int()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        self.call("cuDeviceGetAttribute", byref(is_shared), _CU_INTEGRATED, self.handle)
        # The driver needs some to launch a kernel.
        spare = free.value - free.value // 50
        return min(spare, _MOST_SHARED_BYTES) if is_shared.value else spare

    def allocate(self, size: int) -> Any:
        memory = c_uint64()
        self.call("cuMemAlloc_v2", byref(memory), c_size_t(size))
        return memory

    def host_buffer(self, size: int) -> Any:
        """Return memory that the GPU can reach directly, so that a copy takes as long as the link needs."""
        place = c_void_p()
        self.call("cuMemAllocHost_v2", byref(place), c_size_t(size))
        return (ctypes.c_char * size).from_address(place.value or 0)

    def write(self, memory: Any, data: Any) -> None:
        self.call("cuMemcpyHtoD_v2", memory, data, c_size_t(len(data)))

    def read(self, memory: Any, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", buffer, memory, c_size_t(size))
        return buffer.raw

    def run(self, name: str, words: int, *arguments: Any) -> None:
        kernel, null = c_void_p(), c_void_p()
        self.call("cuModuleGetFunction", byref(kernel), self._module, name.encode())
        parameters = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", kernel, words // BLOCK, 1, 1, BLOCK, 1, 1, 0, null, parameters, null)
        self.call("cuCtxSynchronize")


class OpenCl:
    def __init__(self) -> None:
        self._library = _load("libOpenCL.so.1", "install rocm-opencl-runtime (AMD) or intel-opencl-icd")

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            raise RuntimeError(f"{function} failed with error {status}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        status, create = c_int(), getattr(self._library, function)
        create.restype = c_void_p
        made = c_void_p(create(*arguments, byref(status)))
        if status.value:
            raise RuntimeError(f"{function} failed with error {status.value}")
        return made

    def devices(self, kinds: int) -> List[c_void_p]:
        found: List[c_void_p] = []
        platforms, devices, count = (c_void_p * 16)(), (c_void_p * 256)(), c_uint()
        self._library.clGetPlatformIDs(len(platforms), platforms, byref(count))
        for platform in platforms[: count.value]:
            if not self._library.clGetDeviceIDs(
                c_void_p(platform), c_uint64(kinds), len(devices), devices, byref(count)
            ):
                found += map(c_void_p, devices[: count.value])
        return found

    def is_at(self, device: c_void_p, address: str) -> bool:
        """Check a device's PCI address, except the function, where AMD puts the partition's number."""
        domain, bus, slot = (int(part, 16) for part in address.partition(".")[0].split(":"))
        info, topology = (c_uint * 4)(), (ctypes.c_ubyte * 24)()
        if not self._library.clGetDeviceInfo(device, _CL_PCI_BUS_INFO, c_size_t(16), info, c_void_p()):
            return list(info[:3]) == [domain, bus, slot]
        if not self._library.clGetDeviceInfo(device, _CL_TOPOLOGY_AMD, c_size_t(24), topology, c_void_p()):
            return list(topology[21:23]) == [bus, slot]
        return False


class OpenClDevice:
    def __init__(self, opencl: OpenCl, handle: c_void_p) -> None:
        null, source = c_void_p(), c_char_p(OPENCL_C.encode())
        self._call, self._create, self._handle = opencl.call, opencl.create, handle
        self._context = self._create("clCreateContext", null, 1, byref(handle), null, null)
        self._queue = self._create("clCreateCommandQueue", self._context, handle, c_uint64(0))
        self._program = self._create("clCreateProgramWithSource", self._context, 1, byref(source), null)
        self._call("clBuildProgram", self._program, 1, byref(handle), null, null, null)

    def spare_bytes(self) -> int:
        total, is_shared, null = c_uint64(), c_uint(), c_void_p()
        self._call("clGetDeviceInfo", self._handle, _CL_GLOBAL_MEM_SIZE, c_size_t(8), byref(total), null)
        self._call(
            "clGetDeviceInfo", self._handle, _CL_HOST_UNIFIED_MEMORY, c_size_t(4), byref(is_shared), null
        )
        # OpenCL does not say how much is free.
        spare = total.value - total.value // 10
        return min(spare, _MOST_SHARED_BYTES) if is_shared.value else spare

    def allocate(self, size: int) -> Any:
        return self._create("clCreateBuffer", self._context, c_uint64(1), c_size_t(size), c_void_p())

    def host_buffer(self, size: int) -> Any:
        return ctypes.create_string_buffer(size)

    def write(self, memory: Any, data: Any) -> None:
        null, size = c_void_p(), c_size_t(len(data))
        self._call("clEnqueueWriteBuffer", self._queue, memory, 1, c_size_t(0), size, data, 0, null, null)

    def read(self, memory: Any, size: int) -> bytes:
        null, zero, buffer = c_void_p(), c_size_t(0), ctypes.create_string_buffer(size)
        self._call("clEnqueueReadBuffer", self._queue, memory, 1, zero, c_size_t(size), buffer, 0, null, null)
        return buffer.raw

    def run(self, name: str, words: int, *arguments: Any) -> None:
        null, count = c_void_p(), byref(c_size_t(words))
        kernel = self._create("clCreateKernel", self._program, name.encode())
        for index, each in enumerate(arguments):
            self._call("clSetKernelArg", kernel, index, c_size_t(ctypes.sizeof(each)), byref(each))
        self._call("clEnqueueNDRangeKernel", self._queue, kernel, 1, null, count, null, 0, null, null)
        self._call("clFinish", self._queue)
        self._call("clReleaseKernel", kernel)


Device = Union[CudaDevice, OpenClDevice]


def open_devices(api: str, address: str, uuid: str) -> List[Device]:
    """Open a GPU. AMD's partitions of one are several devices."""
    if api == "cuda":
        return [CudaDevice(address, uuid)]
    opencl = OpenCl()
    handles = [each for each in opencl.devices(CL_GPUS) if opencl.is_at(each, address)]
    if not handles:
        raise NotRunError("OpenCL does not list it; install rocm-opencl-runtime (AMD) or intel-opencl-icd")
    return [OpenClDevice(opencl, each) for each in handles]


def stirred_digest(device: Device, seed: str) -> str:
    data = input_words(seed)
    memory = device.allocate(len(data))
    device.write(memory, data)
    device.run("stir", WORDS, memory)
    return hashlib.sha256(device.read(memory, len(data))).hexdigest()


def check_memory(device: Device, seed: str) -> int:
    """Have each bit of the spare memory hold a 0 and a 1, and return how many bytes that was."""
    errors, spare = device.allocate(4), device.spare_bytes() // (4 * BLOCK) * (4 * BLOCK)
    sizes = [min(_CHUNK_BYTES, spare - start) for start in range(0, spare, _CHUNK_BYTES)]
    if not sizes:
        raise RuntimeError("it has no free memory to test")
    chunks = [(device.allocate(size), size // 4) for size in sizes]
    salts = (c_uint * WORDS).from_buffer_copy(input_words(seed))

    def each_chunk(flip: int, checks: int) -> int:
        device.write(errors, bytes(4))
        for index, (memory, words) in enumerate(chunks):
            device.run("pattern", words, memory, errors, c_uint(salts[index]), c_uint(flip), c_uint(checks))
        return int.from_bytes(device.read(errors, 4), "little")

    for flip in (0xFFFFFFFF, 0):
        # All is written before any is read, which also finds two addresses that lead to one cell.
        each_chunk(flip, checks=0)
        wrong = each_chunk(flip, checks=1)
        if wrong:
            raise RuntimeError(f"its memory lost what was written to it, in {wrong} of {spare // 4} words")
    # A kernel that does nothing would count no error either.
    device.write(chunks[0][0], (salts[0] ^ 1).to_bytes(4, "little"))
    if each_chunk(0, checks=1) != 1:
        raise RuntimeError("its memory test missed an error that was planted")
    return spare


def prove(devices: List[Device], seed: str, with_memory: bool) -> Outcome:
    outcome: Outcome = {"digests": [stirred_digest(each, seed) for each in devices]}
    if with_memory:
        outcome["memory_bytes"] = sum(check_memory(each, seed) for each in devices)
    return outcome


class Child:
    """Works on a GPU in a process of its own, so that a hang or a crash does not affect the others."""

    def __init__(self, work: Callable[[], Outcome]) -> None:
        self._reader, writer = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                os.write(writer, json.dumps(_caught(work)).encode())
            finally:
                os._exit(0)
        os.close(writer)

    def outcome(self, deadline_s: float = DEADLINE_S) -> Outcome:
        if not select.select([self._reader], [], [], deadline_s)[0]:
            os.kill(self._pid, signal.SIGKILL)
            return {"error": f"it gave no answer in {deadline_s:.0f} s"}
        answer = os.read(self._reader, 1 << 16).decode()
        # The pipe closes when the child has ended, and the GPU's memory is free for the next.
        select.select([self._reader], [], [], DEADLINE_S)
        os.close(self._reader)
        return dict(json.loads(answer or '{"error": "the driver crashed the test"}'))


def _caught(work: Callable[[], Outcome]) -> Outcome:
    try:
        return work()
    except NotRunError as error:
        return {"not_run": str(error)}
    except (RuntimeError, AttributeError) as error:
        return {"error": str(error)}


def _enter(root: str) -> None:
    # The parts of the C library must all come from one release of it.
    for name in ("libpthread.so.0", "libm.so.6", "libdl.so.2", "librt.so.1"):
        with suppress(OSError):
            ctypes.CDLL(name)
    os.chroot(root)
    os.chdir("/")


def _main(words: List[str]) -> None:
    options = {}
    while words[0].startswith("--"):
        name, _, value = words.pop(0).partition("=")
        options[name] = value
    if options.get("--root", "/") != "/":
        _enter(options["--root"])

    def work(at: int) -> Outcome:
        return prove(open_devices(*words[at : at + 3]), words[0], "--memory" in options)

    print("\n" + json.dumps([Child(partial(work, at)).outcome() for at in range(1, len(words), 3)]))


if __name__ == "__main__":
    _main(sys.argv[1:])
