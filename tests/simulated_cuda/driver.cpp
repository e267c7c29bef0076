// Stands in for libcuda.so.1. Like the real one, it hands out functions by name and version; here
// they are the callbacks of driver.py.
extern "C" {

void* (*find_callback)(const char* name, int version);

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long, int*) {
  *function = find_callback(name, version);
  return 0;
}
}
