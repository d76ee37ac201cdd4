#include "textflag.h"

// func inlineCall(number, a1, a2, a3, a4 uintptr) (kept uintptr)
TEXT ·inlineCall(SB), NOSPLIT, $0-48
	MOVQ number+0(FP), AX
	MOVQ a1+8(FP), DI
	MOVQ a2+16(FP), SI
	MOVQ a3+24(FP), DX
	MOVQ a4+32(FP), R10
	XORL R8, R8
	SYSCALL
	MOVQ R10, kept+40(FP)
	RET
