# The facade's eBPF program. Its object is committed, so that building Drover needs no C compiler,
# and a unit test fails if that is older than these sources.

HOOK := checkpoint/facade/hook/bpf

.PHONY: generate-bpf

# Needs Debian's clang, llvm and libbpf-dev.
generate-bpf:
	cd $(HOOK) && clang -target bpfel -mcpu=v3 -O2 -g -Wall -Werror -fdebug-compilation-dir=. -I/usr/include/$$(uname -m)-linux-gnu \
		-DSOURCE_SUM=\"$$(LC_ALL=C; cat *.[ch] | sha256sum | cut -c-64)\" -c hook.c -o hook.o && llvm-strip -g hook.o
