package store

import "sync"

// packBuffer has room for any pack, also when it is sealed.
type packBuffer [packBytes + 2*mostBlock]byte

// packBuffers are used again, since clearing and collecting fresh ones costs more than the cipher.
var packBuffers = sync.Pool{New: func() any { return new(packBuffer) }}

// borrow returns so many bytes, of any content.
func borrow(length int) []byte {
	if length > len(packBuffer{}) {
		return make([]byte, length)
	}
	return packBuffers.Get().(*packBuffer)[:length]
}

// giveBack is optional, and only for what nothing uses any more.
func giveBack(buffer []byte) {
	if cap(buffer) == len(packBuffer{}) {
		packBuffers.Put((*packBuffer)(buffer[:cap(buffer)]))
	}
}
