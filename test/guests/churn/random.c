#include "churn.h"

static _Thread_local uint64_t position;

uint64_t scramble(uint64_t value) {
	for (int round = 0; round < 2; round++) value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	return value ^ value >> 32;
}

void seed_thread(uint64_t seed) { position = scramble(seed); }

uint64_t draw(void) { return scramble(++position); }

void fill_bytes(unsigned char *out, size_t size, uint64_t key, uint64_t offset) {
	uint64_t word = scramble(key + offset / 8);
	for (size_t i = 0; i < size; i++, offset++) {
		if (offset % 8 == 0) word = scramble(key + offset / 8);
		out[i] = word >> offset % 8 * 8;
	}
}
