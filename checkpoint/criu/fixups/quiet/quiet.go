// Package quiet lowers the log level of a CRIU that runc has started. runc always asks for the highest, and no option
// overrides that. CRIU then writes some 400 lines for each process, and five for each page that two of them share.
//
// It is a package of its own because the helper links it, which must start fast.
package quiet

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// marker has a name that no container's folder beside it can have.
	marker = ".verbose"
	// warnings is CRIU's LOG_WARN.
	warnings = 2
)

// The protobuf tags of CriuReq.opts, and of images_dir_fd and log_level in it.
const optionsTag, imagesTag, levelTag = 2<<3 | 2, 1 << 3, 9 << 3

// Exempt keeps the whole log for the containers whose work folders are in dir.
func Exempt(dir string) error {
	return errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, marker), nil, 0o600))
}

// Request waits for the first request on CRIU's end of a socket pair, and queues a quiet one in its place. It sends that
// through the client's own end, since CRIU finds the client's folders by asking who has made the pair. After an
// error the request is as it was.
func Request(server int) error {
	request := make([]byte, 1<<16)
	size, _, err := unix.Recvfrom(server, request, unix.MSG_PEEK|unix.MSG_TRUNC)
	if err != nil || size > len(request) {
		return err
	}
	images, level, found := locate(request[:size])
	if !found {
		return nil
	}
	client, err := unix.GetsockoptUcred(server, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	descriptors := "/proc/" + strconv.Itoa(int(client.Pid)) + "/fd/"
	if unix.Access(descriptors+strconv.Itoa(images)+"/../../"+marker, unix.F_OK) == nil {
		return nil
	}
	end, err := otherEnd(server, int(client.Pid), descriptors)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(end) }()
	request[level] = warnings
	if _, err := unix.Write(end, request[:size]); err != nil {
		return err
	}
	_, err = unix.Read(server, request)
	return err
}

// locate returns the client's descriptor of the images' folder, and the offset of the log level. Only numbers come before that.
func locate(request []byte) (images, level int, found bool) {
	inOptions := false
	for at := 0; at < len(request); {
		tag := request[at]
		value, size := binary.Uvarint(request[at+1:])
		switch {
		case size <= 0:
			return 0, 0, false
		case !inOptions && tag == optionsTag:
			inOptions = true
		case tag&0x87 != 0: // It is no number, or its tag is long.
			return 0, 0, false
		case inOptions && tag == imagesTag:
			images = int(value)
		case inOptions && tag == levelTag:
			return images, at + 1, size == 1
		}
		at += 1 + size
	}
	return 0, 0, false
}

// otherEnd copies the client's socket that has something waiting to be read. It has no other of that type.
func otherEnd(server, client int, descriptors string) (int, error) {
	names, err := os.ReadDir(descriptors)
	if err != nil {
		return -1, err
	}
	process, err := unix.PidfdOpen(client, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(process) }()
	style, err := unix.GetsockoptInt(server, unix.SOL_SOCKET, unix.SO_TYPE)
	for _, name := range names {
		number, _ := strconv.Atoi(name.Name())
		end, gone := unix.PidfdGetfd(process, number, 0)
		if gone != nil {
			continue
		}
		its, _ := unix.GetsockoptInt(end, unix.SOL_SOCKET, unix.SO_TYPE)
		if unread, _ := unix.IoctlGetInt(end, unix.SIOCOUTQ); err == nil && its == style && unread > 0 {
			return end, nil
		}
		_ = unix.Close(end)
	}
	return -1, errors.Join(err, errors.New("the client's end is not found"))
}
