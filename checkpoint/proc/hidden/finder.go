package hidden

import (
	"encoding/binary"
	"io"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
)

const tidSize = 4

// mark is some bits of a word that a thread's task_struct leads to.
type mark struct {
	// path has the offset of each pointer on the way, and then the word's.
	path []int32
	bits int32
}

// finder is a BPF iterator over the threads that have a mark.
type finder struct{ iterator *link.Iter }

func newFinder(kernel *layout, m mark) (*finder, error) {
	const contextMeta, contextTask, metaOutput = 0, 8, 0
	context, task, numberOffset := asm.R6, asm.R7, asm.R8
	pid := kernel.offset("task_struct", "thread_pid")
	code := slices.Concat(
		asm.Instructions{
			asm.Mov.Reg(context, asm.R1),
			asm.LoadMem(task, context, contextTask, asm.DWord),
			asm.JEq.Imm(task, 0, "end"),
			asm.Mov.Reg(asm.R0, task),
		},
		follow(m.path...),
		asm.Instructions{asm.And.Imm(asm.R0, m.bits), asm.JEq.Imm(asm.R0, 0, "end"), asm.FnGetCurrentTask.Call()},
		// A thread has a number for each level of PID namespaces, and the reader wants that of its own.
		follow(pid, kernel.offset("pid", "level")),
		asm.Instructions{
			asm.Mov.Reg32(numberOffset, asm.R0),
			asm.Mul.Imm(numberOffset, int32(kernel.structure("upid").Size)),
			asm.Mov.Reg(asm.R0, task),
		},
		follow(pid),
		asm.Instructions{asm.Add.Reg(asm.R0, numberOffset)},
		follow(kernel.offset("pid", "numbers")+kernel.offset("upid", "nr")),
		asm.Instructions{
			asm.LoadMem(asm.R1, context, contextMeta, asm.DWord),
			asm.LoadMem(asm.R1, asm.R1, metaOutput, asm.DWord),
			asm.Mov.Reg(asm.R2, asm.RFP),
			asm.Add.Imm(asm.R2, lastWord),
			asm.Mov.Imm(asm.R3, tidSize),
			asm.FnSeqWrite.Call(),
			asm.Mov.Imm(asm.R0, 0).WithSymbol("end"),
			asm.Return(),
		},
	)
	if kernel.err != nil {
		return nil, kernel.err
	}
	// The kernel lends these helpers only to a program that declares a licence compatible with its own.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "drover_hidden", Type: ebpf.Tracing, AttachType: ebpf.AttachTraceIter, AttachTo: "task", Instructions: code, License: "Dual MIT/GPL",
	})
	if err != nil {
		return nil, err
	}
	defer func() { _ = program.Close() }()
	iterator, err := link.AttachIter(link.IterOptions{Program: program})
	return &finder{iterator}, err
}

// lastWord is where on the stack follow leaves a copy of its result.
const lastWord = -8

// follow replaces the pointer in R0 with the word at each offset from it, in turn. A null pointer leads to zero.
func follow(offsets ...int32) (code asm.Instructions) {
	for _, offset := range offsets {
		code = append(code,
			asm.Mov.Reg(asm.R3, asm.R0),
			asm.Add.Imm(asm.R3, offset),
			asm.Mov.Reg(asm.R1, asm.RFP),
			asm.Add.Imm(asm.R1, lastWord),
			asm.Mov.Imm(asm.R2, -lastWord),
			asm.FnProbeReadKernel.Call(),
			asm.LoadMem(asm.R0, asm.RFP, lastWord, asm.DWord),
		)
	}
	return code
}

func (f *finder) threads() (tids []int, err error) {
	output, err := f.iterator.Open()
	if err != nil {
		return nil, err
	}
	defer func() { _ = output.Close() }()
	numbers, err := io.ReadAll(output)
	for number := range slices.Chunk(numbers, tidSize) {
		tids = append(tids, int(binary.NativeEndian.Uint32(number)))
	}
	return tids, err
}

func (f *finder) close() { _ = f.iterator.Close() }
