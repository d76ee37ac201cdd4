#include "textflag.h"

// start is the entry point that the Makefile asks for. Only amd64's does more.
TEXT start(SB), NOSPLIT|NOFRAME, $0
	JMP _rt0_arm64_linux(SB)
