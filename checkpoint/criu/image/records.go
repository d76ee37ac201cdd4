package image

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"google.golang.org/protobuf/proto"
)

// Record is an entry with the raw bytes that follow it, such as a pipe's content.
type Record[M proto.Message] struct {
	Entry M
	Data  []byte
}

var errCutShort = errors.New("it is cut short")

// ReadRecords reads an image in which dataSize bytes follow each entry. CRIU
// leaves out empty images, so one that is missing has no records.
func ReadRecords[T any, M Message[T]](path string, dataSize func(M) uint32) (Header, []Record[M], error) {
	header, rest, err := load(path)
	if errors.Is(err, fs.ErrNotExist) {
		return header, nil, nil
	}
	var records []Record[M]
	for err == nil && len(rest) > 0 {
		entry := M(new(T))
		if rest, err = decode(rest, entry); err != nil {
			break
		}
		if size := uint64(dataSize(entry)); size > uint64(len(rest)) {
			err = errCutShort
		} else {
			records, rest = append(records, Record[M]{entry, rest[:size]}), rest[size:]
		}
	}
	if err != nil {
		return header, nil, fmt.Errorf("image %s: %w", path, err)
	}
	return header, records, nil
}

// WriteRecords replaces an image.
func WriteRecords[M proto.Message](path string, header Header, records []Record[M]) error {
	data := binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, header[0]), header[1])
	for _, record := range records {
		encoded, err := proto.MarshalOptions{AllowPartial: true}.Marshal(record.Entry)
		if err != nil {
			return fmt.Errorf("image %s: %w", path, err)
		}
		data = append(append(binary.LittleEndian.AppendUint32(data, uint32(len(encoded))), encoded...), record.Data...)
	}
	return replace(path, data)
}

func load(path string) (header Header, rest []byte, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return header, nil, err
	}
	n, err := binary.Decode(data, binary.LittleEndian, &header)
	if err != nil {
		return header, nil, errCutShort
	}
	return header, data[n:], nil
}

func decode(data []byte, entry proto.Message) (rest []byte, err error) {
	const lengthSize = 4
	if len(data) < lengthSize {
		return nil, errCutShort
	}
	size, data := uint64(binary.LittleEndian.Uint32(data)), data[lengthSize:]
	if size > uint64(len(data)) {
		return nil, errCutShort
	}
	return data[size:], proto.UnmarshalOptions{AllowPartial: true}.Unmarshal(data[:size], entry)
}
