// Stands in for libnccl.so.2, as far as one communicator's all-reduce needs. nccl.py does the sum.
extern "C" {

struct UniqueId {
  char bytes[128];
};

struct Communicator {
  int size, rank;
} communicator;

int (*all_reduce)(void*, void*, unsigned long, int, int, int size, int rank, void*);

int ncclGetUniqueId(UniqueId* id) {
  *id = {"id"};
  return 0;
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId, int rank, void*) {
  *made = &(communicator = {size, rank});
  return 0;
}

int ncclAllReduce(void* from, void* to, unsigned long count, int type, int op, Communicator* among,
                  void* stream) {
  return all_reduce(from, to, count, type, op, among->size, among->rank, stream);
}

int ncclCommDestroy(Communicator*) { return 0; }

const char* ncclGetErrorString(int) { return "the simulated NCCL failed"; }
}
