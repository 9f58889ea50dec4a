// tensorshm's C interface: entries, followers and channels. It needs C11. docs/c.md is its guide.
//
// Every call returns a status. If that is not TSHM_OK, tshm_last_error() says why, and a handle
// that the call was to make is NULL. Any thread may use any handle. Each handle is given back with
// tshm_close(), and using it afterwards is TSHM_CLOSED. Text is UTF-8, and ends with a NUL. No call
// is safe in a signal handler.
//
// A `stream` is a cudaStream_t or a hipStream_t. NULL is the default stream, and is what calls on
// host memory take. A `timeout` counts seconds: 0 does not wait, and TSHM_FOREVER has no end.

#ifndef TENSORSHM_TENSORSHM_H
#define TENSORSHM_TENSORSHM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// An installation has DLPack's header beside this one, for programs that have not included theirs.
#include "dlpack/dlpack.h"

#if !defined(DLPACK_MAJOR_VERSION) || DLPACK_MAJOR_VERSION != 1
#error "tensorshm needs DLPack 1.x, and another dlpack.h was included first"
#endif

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define TSHM_FOREVER (-1.0)

typedef enum tshm_status {
  TSHM_OK = 0,
  TSHM_SYSTEM_ERROR = 1,  ///< The operating system refused: out of descriptors, a full disk.
  TSHM_NOT_FOUND = 2,
  TSHM_CONFLICT = 3,
  TSHM_TIMEOUT = 4,
  TSHM_INVALID_ARGUMENT = 5,
  TSHM_FORMAT_ERROR = 6,
  TSHM_OUT_OF_MEMORY = 7,
  TSHM_PERMISSION_DENIED = 8,
  TSHM_UNSUPPORTED = 9,
  TSHM_CLOSED = 10,
  TSHM_PEER_LOST = 11,
  TSHM_DEVICE_ERROR = 12,
  TSHM_END_OF_CHANNEL =
      100,  ///< From tshm_recv(): the senders have closed, and no message is left.
} tshm_status;

typedef struct tshm_store tshm_store;
typedef struct tshm_entry tshm_entry;
typedef struct tshm_draft tshm_draft;
typedef struct tshm_follower tshm_follower;
typedef struct tshm_sender tshm_sender;
typedef struct tshm_reservation tshm_reservation;
typedef struct tshm_receiver tshm_receiver;
typedef struct tshm_message tshm_message;

/// Strides count elements, and NULL strides mean row-major.
typedef struct tshm_named_tensor {
  const char* key;
  DLTensor tensor;
} tshm_named_tensor;

/// One item of metadata.
typedef struct tshm_pair {
  const char* key;
  const char* value;
} tshm_pair;

/// The bits of an options struct's `flags`. Each struct says which of them it takes.
enum {
  TSHM_NO_AUTOSTART = 1 << 0,
  TSHM_WRITABLE = 1 << 1,
  TSHM_TRANSIENT = 1 << 2,
  TSHM_EVICTABLE = 1 << 3,
  TSHM_KEEP_VIEWS = 1 << 4,
  TSHM_IF_VERSION = 1 << 5,
  TSHM_BROADCAST = 1 << 6,
  TSHM_STRICT = 1 << 7,
};

// Set `size` to the struct's sizeof, so that later releases can add fields. Zero is the default of
// every other field, and NULL options are all the defaults.

typedef struct tshm_connect_options {
  size_t size;
  uint64_t flags;         ///< TSHM_NO_AUTOSTART: fail if no daemon runs, and do not start one.
  const char* directory;  ///< The default is $TENSORSHM_DIR, else /tmp/tensorshm-<uid>.
} tshm_connect_options;

typedef struct tshm_put_options {
  size_t size;
  /// TSHM_WRITABLE, TSHM_TRANSIENT, TSHM_EVICTABLE, TSHM_KEEP_VIEWS and TSHM_IF_VERSION.
  uint64_t flags;
  /// By default, tshm_put() keeps each tensor on its device, and tshm_create() takes that of its
  /// specs, or else the current GPU if there is one. A device_id of -1 is the thread's current GPU.
  DLDevice device;
  const tshm_pair* metadata;
  size_t metadata_count;
  /// With TSHM_IF_VERSION, publishes only over this version (0: only if the name is absent).
  uint64_t if_version;
} tshm_put_options;

typedef struct tshm_get_options {
  size_t size;
  uint64_t flags;  ///< TSHM_WRITABLE: maps an entry for writing, if it was published with it too.
} tshm_get_options;

typedef struct tshm_sender_options {
  size_t size;
  uint64_t flags;  ///< TSHM_BROADCAST and TSHM_TRANSIENT.
  /// By default, that of the first tensor sent. If tshm_reserve() comes first, it is the current
  /// GPU if there is one.
  DLDevice device;
  uint64_t capacity_bytes;  ///< The bytes that may be in flight; 256 MiB by default.
  uint64_t depth;           ///< The messages that may be in flight; 32 by default.
} tshm_sender_options;

typedef struct tshm_send_options {
  size_t size;
  uint64_t flags;  ///< None so far.
  const tshm_pair* metadata;
  size_t metadata_count;
} tshm_send_options;

typedef struct tshm_receiver_options {
  size_t size;
  uint64_t flags;      ///< TSHM_STRICT: the failure of any sender is TSHM_PEER_LOST.
  uint64_t keep_last;  ///< Sees only the newest so many of each sender's messages; by default, all.
  uint64_t senders;    ///< The channel ends once so many have joined and closed; 1 by default.
} tshm_receiver_options;

/// Says why this thread's last failed call failed. It is valid until the thread's next failure.
const char* tshm_last_error(void);

/// The library's release, such as "0.2.0".
const char* tshm_library_version(void);

/// Gives back any handle, even if it fails. Calls that were given that handle and are waiting end
/// with TSHM_CLOSED. A draft or a reservation that was not committed is dropped. A sender first
/// waits until its streams have finished what was sent. GPU memory goes after the work queued now.
tshm_status tshm_close(void* handle);

// Entries.

/// Entries, senders and receivers go on after the store is closed. Drafts and followers need it.
tshm_status tshm_connect(const tshm_connect_options* options, tshm_store** store);

/// Copies the tensors after the work queued on `stream`, and publishes them atomically. They are
/// free to change once it returns. `version` may be NULL.
tshm_status tshm_put(tshm_store* store, void* stream, const char* name,
                     const tshm_named_tensor* tensors, size_t count,
                     const tshm_put_options* options, uint64_t* version);

/// Makes zeroed tensors to write in place. The `data` of `specs` is not read, and their
/// `device` may be zero. If it is set, and the memory would be elsewhere, that is an error.
tshm_status tshm_create(tshm_store* store, const char* name, const tshm_named_tensor* specs,
                        size_t count, const tshm_put_options* options, tshm_draft** draft);

/// Waits for `stream`, and publishes the draft. `version` may be NULL.
tshm_status tshm_commit_draft(tshm_draft* draft, void* stream, uint64_t* version);

/// Maps the current version, whose bytes are ready on every stream. Waits for a missing name.
tshm_status tshm_get(tshm_store* store, const char* name, double timeout,
                     const tshm_get_options* options, tshm_entry** entry);

/// Those who have the entry open keep their tensors.
tshm_status tshm_remove(tshm_store* store, const char* name);

/// Calls `visit` for each entry whose name starts with `prefix`, in the order of their names.
tshm_status tshm_list(tshm_store* store, const char* prefix,
                      void (*visit)(const char* name, void* context), void* context);

/// These two take an entry or a follower. It is stale if its name was replaced, moved or removed.
tshm_status tshm_version(const void* handle, uint64_t* version);
tshm_status tshm_is_stale(const void* handle, bool* is_stale);

// The contents of an entry, a draft, a follower, a reservation or a message. The pointers that
// these calls give are valid until that handle is closed. Write only to drafts and reservations
// that are not committed yet, messages of a queue, and entries opened with TSHM_WRITABLE.

tshm_status tshm_count(const void* handle, size_t* count);
tshm_status tshm_tensor(const void* handle, const char* key, DLTensor* tensor);
tshm_status tshm_tensor_at(const void* handle, size_t position, tshm_named_tensor* tensor);

/// A tensor that keeps its memory, also after the handle is closed, until its deleter is called.
tshm_status tshm_export(const void* handle, const char* key,
                        struct DLManagedTensorVersioned** tensor);

/// TSHM_NOT_FOUND for a missing key. A follower's value is valid only until tshm_refresh().
tshm_status tshm_metadata(const void* handle, const char* key, const char** value);

/// Says that work on `stream` uses the tensors, so that their memory is released after that work.
/// The stream must outlive the handle, and the tensors that were exported from it.
tshm_status tshm_record_stream(const void* handle, void* stream);

// Followers: a name's tensors, read-only, at addresses that stay the same from version to version.
// Nothing may use the tensors during tshm_refresh(), or from tshm_sleep() to the next refresh.

tshm_status tshm_follow(tshm_store* store, const char* name, double timeout,
                        tshm_follower** follower);

/// Maps the current version, after all work queued on its GPUs. Waits up to `timeout` for one that
/// is not mapped yet. A version of another layout is TSHM_CONFLICT. `has_changed` may be NULL.
tshm_status tshm_refresh(tshm_follower* follower, double timeout, bool* has_changed);

/// Lets go of the memory, and keeps the addresses.
tshm_status tshm_sleep(tshm_follower* follower);

// Channels.

tshm_status tshm_open_sender(tshm_store* store, const char* name,
                             const tshm_sender_options* options, tshm_sender** sender);

/// Queues a copy of the tensors on `stream`. Tensors on the sender's GPU must stay as they are
/// until the stream gets there, and others are copied at once. `timeout` is for free space.
tshm_status tshm_send(tshm_sender* sender, void* stream, const tshm_named_tensor* tensors,
                      size_t count, double timeout, const tshm_send_options* options);

/// Gives a message to write in place on `stream`. `specs` are as for tshm_create().
tshm_status tshm_reserve(tshm_sender* sender, void* stream, const tshm_named_tensor* specs,
                         size_t count, double timeout, const tshm_send_options* options,
                         tshm_reservation** reservation);

/// Sends the message once its stream has done the work queued by now, and does not wait for that.
tshm_status tshm_commit_reservation(tshm_reservation* reservation);

tshm_status tshm_wait_for_receivers(tshm_sender* sender, uint32_t count, double timeout);

/// The same as tshm_close(), but receivers with TSHM_STRICT learn that this sender has failed.
tshm_status tshm_abort_sender(tshm_sender* sender);

tshm_status tshm_open_receiver(tshm_store* store, const char* name,
                               const tshm_receiver_options* options, tshm_receiver** receiver);

/// Takes the next message, to be used on `stream`. Its space returns to the sender when it is
/// closed and `stream` has done the work queued by then, so the stream must live that long.
tshm_status tshm_recv(tshm_receiver* receiver, void* stream, double timeout,
                      tshm_message** message);

/// A descriptor to poll, which is readable while tshm_recv() would not wait. Do not close it.
tshm_status tshm_fileno(tshm_receiver* receiver, int* descriptor);

/// `sequence` counts each sender's messages from 0. `dropped` is how many of them a receiver with
/// `keep_last` missed just before this one. Either may be NULL.
tshm_status tshm_sequence(tshm_message* message, uint64_t* sequence, uint64_t* dropped);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
