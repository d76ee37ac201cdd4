package image

import (
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Warm builds the codecs of CRIU's messages, which otherwise takes some ten milliseconds of the pause.
var Warm = sync.OnceFunc(func() {
	protoregistry.GlobalTypes.RangeMessages(func(m protoreflect.MessageType) bool {
		if m.Descriptor().ParentFile().Package() == "" { // Only CRIU's have none.
			_ = proto.Size(m.New().Interface())
		}
		return true
	})
})
