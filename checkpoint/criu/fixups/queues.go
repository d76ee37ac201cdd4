package fixups

import (
	"errors"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	skpacket "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-packet"

	"drover.dev/drover/checkpoint/criu/image"
)

// GappedQueue is a Unix socket's queue with an empty datagram.
type GappedQueue struct {
	Socket uint64
	Data   [][]byte
}

type packet = image.Record[*skpacket.SkPacketEntry]

// FillGaps keeps CRIU's packets where it has them, for the descriptors that they carry. It may be repeated.
func FillGaps(images image.Dir, queues []GappedQueue) error {
	if len(queues) == 0 {
		return nil
	}
	path := images.File("sk-queues")
	files, err := image.Entries[fdinfo.FileEntry](images.File("files"))
	_, packets, readErr := image.ReadRecords(path, (*skpacket.SkPacketEntry).GetLength)
	if err := errors.Join(err, readErr); err != nil {
		return err
	}
	ids, dumped := map[uint32]uint32{}, map[uint32][]packet{}
	for _, file := range files {
		ids[file.GetUsk().GetIno()] = file.GetId()
	}
	for _, p := range packets {
		dumped[p.Entry.GetIdFor()] = append(dumped[p.Entry.GetIdFor()], p)
	}
	for _, q := range queues {
		id := ids[uint32(q.Socket)]
		full := slices.DeleteFunc(dumped[id], func(p packet) bool { return len(p.Data) == 0 })
		dumped[id] = nil
		for _, data := range q.Data {
			next := packet{Entry: &skpacket.SkPacketEntry{IdFor: &id, Length: new(uint32(len(data)))}, Data: data}
			if len(data) > 0 && len(full) > 0 {
				next, full = full[0], full[1:]
			}
			dumped[id] = append(dumped[id], next)
		}
	}
	packets = nil
	for _, queue := range dumped {
		packets = append(packets, queue...)
	}
	return image.WriteRecords(path, image.SocketQueuesHeader, packets)
}

// KeepSocketFiles stops CRIU from removing the files of those sockets, given by inode, whose first name was removed.
func KeepSocketFiles(images image.Dir, sockets []uint64) error {
	if len(sockets) == 0 {
		return nil
	}
	return image.Edit(images.Find("files"), func(file *fdinfo.FileEntry) bool {
		if file.Usk != nil && slices.Contains(sockets, uint64(file.Usk.GetIno())) {
			file.Usk.Deleted = nil
		}
		return true
	})
}
