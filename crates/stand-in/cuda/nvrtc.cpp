// The kernel is already part of the stand-in driver, so every program compiles to one byte.
#include <cstddef>

extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0; }
int nvrtcCreateProgram(void*, const char*, const char*, int, const char**, const char**) { return 0; }
int nvrtcCompileProgram(void*, int, const char**) { return 0; }
int nvrtcGetProgramLogSize(void*, size_t* size) { return *size = 1, 0; }
int nvrtcGetProgramLog(void*, char* log) { return *log = 0; }
int nvrtcGetCUBINSize(void*, size_t* size) { return *size = 1, 0; }
int nvrtcGetCUBIN(void*, char* image) { return *image = 0; }
int nvrtcDestroyProgram(void*) { return 0; }
}
