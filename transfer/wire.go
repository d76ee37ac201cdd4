package transfer

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

const (
	// chunkSize is the most data in one message.
	chunkSize = 512 << 10
	// maxMessage fits a list of some 300,000 connections.
	maxMessage = 64 << 20
	// window bounds an attempt's unacknowledged data, and so what either side
	// buffers. It fills 10 Gbit/s at a round trip of 6 ms.
	window = 8 << 20
	// flowWindow is wider, so that HTTP/2 never holds a source back.
	flowWindow = 2 * window
	// ioBuffer batches system calls.
	ioBuffer = 256 << 10

	// An agent that is silent for pingInterval plus pingTimeout counts as gone,
	// even if its kernel still answers.
	pingInterval = 10 * time.Second
	pingTimeout  = 5 * time.Second
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// openingChecksum also seeds those of the stream's chunks, so that none passes in another stream.
func openingChecksum(opening *agentv1.Opening) uint32 {
	header := binary.LittleEndian.AppendUint32(nil, opening.GetNumber())
	header = binary.LittleEndian.AppendUint32(header, uint32(opening.GetPart().GetKind()))
	return crc32.Checksum(append(header, opening.GetPart().GetName()...), castagnoli)
}

func chunkChecksum(seed uint32, chunk *agentv1.Frame) uint32 {
	var header [9]byte
	binary.LittleEndian.PutUint64(header[:], chunk.GetIndex())
	if chunk.GetLast() {
		header[8] = 1
	}
	if chunk.GetCompressed() {
		header[8] |= 2
	}
	return crc32.Update(crc32.Update(seed, castagnoli, header[:]), castagnoli, chunk.GetData())
}

// Verdict is the target's final answer. A nil Aborted means that it has resumed the pod.
type Verdict struct {
	Aborted *errclass.Error
}

func encodeProblem(p *errclass.Error) *agentv1.Problem {
	return &agentv1.Problem{Reason: string(p.Class), Message: p.Message}
}

func decodeProblem(p *agentv1.Problem) *errclass.Error {
	return errclass.Class(p.GetReason()).Errorf("%s", p.GetMessage())
}

// encodeError lets a handler's Problem cross the wire.
func encodeError(err error) error {
	if err == nil {
		return nil
	}
	problem := errclass.Of(err, errclass.TransferFailed)
	detailed, err := status.New(codes.Aborted, problem.Message).WithDetails(encodeProblem(problem))
	if err != nil {
		return err
	}
	return detailed.Err()
}

// decodeError returns a Problem for any failed call.
func decodeError(err error) error {
	if err == nil {
		return nil
	}
	if problem, ok := errors.AsType[*errclass.Error](err); ok {
		return problem
	}
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if problem, ok := detail.(*agentv1.Problem); ok {
			return decodeProblem(problem)
		}
	}
	return errclass.TransferFailed.Errorf("the target's agent: %s", failure.Message())
}
