#include "textflag.h"

DATA  action<>+0(SB)/8, $"CRTOOLS_"
DATA  action<>+8(SB)/8, $"SCRIPT_A"
DATA  action<>+16(SB)/8, $"CTION=pr"
DATA  action<>+24(SB)/8, $"e-resume"
GLOBL action<>(SB), RODATA, $32

#define NAME_LENGTH 22

// start is the entry point that the Makefile asks for. CRIU runs an action script at six stages of a restore, and
// helper.Hold has work at one. At the others this exits before Go's runtime, which takes two thirds of the time, starts.
TEXT start(SB), NOSPLIT|NOFRAME, $0
	MOVQ (SP), AX
	LEAQ 16(SP)(AX*8), BX // The environment, after the count, the arguments and their end.

variable:
	MOVQ  (BX), SI
	TESTQ SI, SI
	JEQ   run
	ADDQ  $8, BX
	LEAQ  action<>(SB), DI
	MOVQ  $32, CX
	REP; CMPSB
	JEQ   run
	CMPQ  CX, $(32-NAME_LENGTH)
	JGE   variable
	MOVL  $231, AX // exit_group
	XORL  DI, DI
	SYSCALL

run:
	JMP _rt0_amd64_linux(SB)
