// Package errclass sorts errors by what a user can do about them, for the packages that know nothing of
// Drover's resources. The agent reports a class as the reason of the same name.
package errclass

import (
	"errors"
	"fmt"
	"strings"
)

// Class is a kind of error. One that comes from another agent may be any reason.
type Class string

// The classes that a capture, a restore and a transfer give.
const (
	Device               Class = "Device"
	MemoryLimit          Class = "MemoryLimit"
	NeedsDroverRuntime   Class = "NeedsDroverRuntime"
	NodeNotCapable       Class = "NodeNotCapable"
	PodNotRunning        Class = "PodNotRunning"
	SnapshotInvalid      Class = "SnapshotInvalid"
	StoreFailed          Class = "StoreFailed"
	SysVIPC              Class = "SysVIPC"
	Terminal             Class = "Terminal"
	TooLarge             Class = "TooLarge"
	TransferFailed       Class = "TransferFailed"
	UnsupportedFile      Class = "UnsupportedFile"
	UnsupportedNamespace Class = "UnsupportedNamespace"
	UnsupportedProcess   Class = "UnsupportedProcess"
	UnsupportedSocket    Class = "UnsupportedSocket"
)

// Error is an error of some class.
type Error struct {
	Class   Class
	Message string
}

func (e *Error) Error() string { return string(e.Class) + ": " + e.Message }

// maxMessage bounds what an error adds to a status, in bytes.
const maxMessage = 4096

// Errorf returns an error of the class. Its message is valid UTF-8, as protocols and the API need, and cut to 4 KiB.
func (c Class) Errorf(format string, args ...any) *Error {
	message := fmt.Sprintf(format, args...)
	if len(message) > maxMessage {
		message = message[:maxMessage-len("...")] + "..."
	}
	return &Error{c, strings.ToValidUTF8(message, "?")}
}

// Of returns the classed error that err wraps, or else err in the given class.
func Of(err error, otherwise Class) *Error {
	if classed, ok := errors.AsType[*Error](err); ok {
		return classed
	}
	return otherwise.Errorf("%v", err)
}
