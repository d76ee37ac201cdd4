package hook

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// batch is a part of what getdents has returned. Its tag is 0 unless it is to be filtered.
type batch struct {
	at, end uintptr
	folder  uint64
	device  Device
	tag     uint32
	fd      int32
	// isText is set if it is instead a part of a file in /proc that lists locks.
	isText uint32
}

// longestRecord is what a record's length can say.
const longestRecord = 0xfff8

// relist shows a batch's inode numbers, and hides the entries that its listing has already yielded.
func (r *request) relist(table Table) {
	buffer := make([]byte, r.batch.end-r.batch.at)
	if !r.read(r.batch.at, buffer) {
		return
	}
	listing := Listing{r.batch.folder, r.batch.tag}
	var shown []record
	for entry := range records(buffer) {
		if listing.Tag == 0 || table.Yields(listing, entry.name()) {
			binary.NativeEndian.PutUint64(entry, table.Shown(Identity{r.batch.device, binary.NativeEndian.Uint64(entry)}).Inode)
			shown = append(shown, entry)
		}
	}
	r.write(r.batch.at, spread(shown, len(buffer)))
	if listing.Tag != 0 {
		r.skipHidden(table, listing)
	}
}

// spread lengthens records until they fill the length that the kernel has returned. If they are too few, removed entries do.
func spread(shown []record, length int) []byte {
	spare := length
	for _, entry := range shown {
		spare -= len(entry)
	}
	filler := record{typeAt: unix.DT_DIR, nameAt: '.', 23: 0}
	out := make([]byte, length)
	for at := 0; at+len(filler) <= length; {
		entry := filler
		if len(shown) > 0 {
			entry, shown = shown[0], shown[1:]
		} else {
			spare -= len(filler)
		}
		padding := min(spare, longestRecord-len(entry))
		if left := spare - padding; left > 0 && left < len(filler) {
			padding -= len(filler)
		}
		copy(out[at:], entry)
		binary.NativeEndian.PutUint16(out[at+lengthAt:], uint16(len(entry)+padding))
		at, spare = at+len(entry)+padding, spare-padding
	}
	return out
}

// skipHidden moves the description on to its next entry that is shown, so that no batch is without one.
func (r *request) skipHidden(table Table, listing Listing) {
	status, _ := proc.StatusOf(int(r.thread))
	f, err := BorrowFolder(status.Process(), int(r.batch.fd))
	if err != nil {
		return
	}
	defer f.Close()
	position, err := f.Position()
	if own, _ := f.Listing(); err != nil || own != listing {
		return
	}
	found := false
	err = f.scan(position, 4<<10, func(e Entry) bool {
		position, found = e.Position, table.Yields(listing, e.Name)
		return !found
	})
	if found || err != nil {
		_ = f.SeekTo(position)
	}
}
