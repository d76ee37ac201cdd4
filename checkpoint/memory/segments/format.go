// Package segments pre-copies shared memory that a container has only mapped: anonymous shared
// mappings, and memfds without a descriptor. CRIU would read, send and restore all of it in the
// pause. Here each segment arrives in a memfd, which the restored processes map in its place.
//
// Every pass compares every page. The kernel's marks would not do: they are in each process's page
// tables, and end with a process that wrote.
package segments

import (
	"fmt"
	"os"

	"drover.dev/drover/checkpoint/state"
)

const (
	// maxSegments bounds the descriptors that a container takes. CRIU carries any further segment.
	maxSegments = 64
	// smallest is the size below which CRIU is as quick.
	smallest = 1 << 20
	// maxName is the kernel's limit for a memfd's name.
	maxName = 249

	pagesPerBlock = 64
)

var (
	pageSize  = int64(os.Getpagesize())
	blockSize = pagesPerBlock * pageSize
)

// ID is a segment's inode on the source.
type ID uint64

// Key is the name that the segment has in CRIU's images.
func (id ID) Key() string { return fmt.Sprint("drover-segment-", uint64(id)) }

const (
	// frameSegment says that a segment exists, and is Offset bytes long. Its name follows.
	frameSegment state.FrameKind = iota + 1
	// framePages is followed by the bytes at Offset.
	framePages
	// frameHole says that the bytes at Offset are zeros. Nothing follows.
	frameHole
	// frameEnd ends a pass, and with it each segment that the pass did not name.
	frameEnd
	// frameDigest is followed by what digestOf must make of the segment by now.
	frameDigest
	// frameDrop ends a segment before the pass has brought any other.
	frameDrop
)
