#pragma once

// Everything but <tensorshm/dlpack.hpp>, which brings DLPack's names.
#include "tensorshm/cache.hpp"
#include "tensorshm/channel.hpp"
#include "tensorshm/checkpoint.hpp"
#include "tensorshm/follower.hpp"
#include "tensorshm/group.hpp"
#include "tensorshm/ipc.hpp"
#include "tensorshm/pool.hpp"
#include "tensorshm/store.hpp"
