// Sends an entry's tensor down a channel, one row in each message: feed ENTRY KEY CHANNEL
// The rows stay on the entry's device, so for a GPU entry no byte passes through the host.
//
//   cc feed.c $(python -m tensorshm --cflags --libs) -o feed

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <tensorshm/tensorshm.h>

static tshm_sender* sender = NULL;

static void check(tshm_status status) {
  if (status == TSHM_OK) return;
  fprintf(stderr, "%s\n", tshm_last_error());
  if (sender != NULL) tshm_abort_sender(sender);  // A plain exit would look like an orderly end.
  exit(EXIT_FAILURE);
}

static DLTensor row_of(DLTensor tensor, int64_t row) {
  const int element_bytes = tensor.dtype.bits * tensor.dtype.lanes / 8;
  tensor.byte_offset += (uint64_t)(row * tensor.strides[0] * element_bytes);
  tensor.ndim -= 1;
  tensor.shape += 1;
  tensor.strides += 1;
  return tensor;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: feed ENTRY KEY CHANNEL\n");
    return EXIT_FAILURE;
  }
  tshm_store* store = NULL;
  tshm_entry* entry = NULL;
  DLTensor tensor;
  check(tshm_connect(NULL, &store));
  check(tshm_get(store, argv[1], 0, NULL, &entry));
  check(tshm_tensor(entry, argv[2], &tensor));
  if (tensor.ndim == 0) {
    fprintf(stderr, "the tensor is a scalar, and has no rows\n");
    return EXIT_FAILURE;
  }

  const tshm_sender_options options = {.size = sizeof options, .device = tensor.device};
  check(tshm_open_sender(store, argv[3], &options, &sender));
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    const tshm_named_tensor message = {"row", row_of(tensor, row)};
    check(tshm_send(sender, NULL, &message, 1, TSHM_FOREVER, NULL));
  }
  printf("sent %" PRId64 " rows in %s memory\n", tensor.shape[0],
         tensor.device.device_type == kDLCPU ? "host" : "GPU");

  check(tshm_close(sender));  // It waits for the copies, which read the entry.
  check(tshm_close(entry));
  check(tshm_close(store));
  return EXIT_SUCCESS;
}
