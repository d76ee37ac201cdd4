package carry

import (
	"errors"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	skpacket "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-packet"

	"drover.dev/drover/checkpoint/criu/image"
)

// CRIU leaves empty datagrams out of a Unix socket's queue. If the first one is empty, it leaves out the whole queue.

// gappedQueue is a queue with an empty datagram.
type gappedQueue struct {
	Socket uint64
	Data   [][]byte
}

type packet = image.Record[*skpacket.SkPacketEntry]

func (d datagram) isEmpty() bool { return len(d.data) == 0 }

// gapsIn returns nothing for a queue that CRIU gets right.
func gapsIn(socket uint64, queue []datagram) ([]gappedQueue, error) {
	if !slices.ContainsFunc(queue, datagram.isEmpty) {
		return nil, nil
	}
	gapped := gappedQueue{Socket: socket}
	for _, d := range queue {
		if d.hasRights && (d.isEmpty() || queue[0].isEmpty()) {
			return nil, refusal("has a descriptor unread in or behind an empty datagram")
		}
		gapped.Data = append(gapped.Data, d.data)
	}
	return []gappedQueue{gapped}, nil
}

// fillGaps keeps CRIU's packets where it has them, for the descriptors that they carry. It may be repeated.
func fillGaps(images image.Dir, queues []gappedQueue) error {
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
