// A kernel with no race, in which racecheck reports some: `make sanitize ARGS=false-alarm`.
//
// It has the pattern of the persistent recurrence: some warps serve several clients in turn, each
// through barriers of its own. Every write has a barrier with all its readers on either side. The
// reports go away with one client.
#include "parts.h"

namespace seqops {

constexpr char kSource[] = R"(
constexpr int kRounds = 64;

template <int kServers, int kClients, int kClientWarps>
__global__ void serve_in_turn(int* totals) {
  constexpr int kParties = 32 * (kServers + kClientWarps);
  __shared__ volatile int questions[kClients][kClientWarps][32], answers[kClients][kServers][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto asked = [](int client) { ptx::barrier_sync(1 + client, kParties); };
  const auto answered = [](int client) { ptx::barrier_sync(8 + client, kParties); };
  for (int turn = 0; turn < kRounds * kClients; ++turn) {
    const int client = turn % kClients;
    if (warp < kServers) {
      asked(client);
      answers[client][warp][lane] = questions[client][lane % kClientWarps][lane];
      answered(client);
    } else if ((warp - kServers) / kClientWarps == client) {
      questions[client][(warp - kServers) % kClientWarps][lane] = turn;
      asked(client);
      answered(client);
      atomicAdd(totals + lane, answers[client][lane % kServers][lane]);
    }
  }
})";

void false_alarm(Stream& stream) {
  Buffers buffers;
  int* totals = buffers.zeros<int>(32);
  constexpr int kClients = 2;
  for (const auto& [servers, client_warps] : {std::pair{7, 1}, {1, 2}, {1, 3}}) {
    stream.launch({"device/ptx.cuh",
                   instantiation("serve_in_turn", servers, kClients, client_warps), kSource},
                  {32, 32 * (servers + kClients * client_warps)}, totals);
  }
}

}  // namespace seqops
