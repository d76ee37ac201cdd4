// Package memory copies the private anonymous memory of a container's processes
// into a page file on another node: in passes while they run, and once more
// while they are frozen. CRIU moves everything else.
//
// A pass is a stream of frames. Page frames say where in the page file their
// bytes go, so a page that changed overwrites its older copy. The final pass ends
// with the index, which alone gives those bytes a meaning.
package memory

import (
	"os"

	"drover.dev/drover/checkpoint/state"
)

const (
	formatVersion = 1

	pagesFile      = "memory.pages"
	indexFile      = "memory.index"
	spareIndexFile = "memory.spare"

	// maxIndexBytes is enough for about four million separate extents.
	maxIndexBytes = 64 << 20
)

var pageSize = uint64(os.Getpagesize())

const (
	framePages state.FrameKind = iota + 1
	frameIndex
	frameEnd
	// frameProof may follow the index. After it come only a frameDigest for each block that a process has, and the end.
	frameProof
	frameDigest
)
