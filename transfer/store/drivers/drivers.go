// Package drivers lets package store open the clouds' buckets. Only programs import it, since it takes minutes to compile.
package drivers

import (
	_ "gocloud.dev/blob/azureblob"             // azblob://
	_ "gocloud.dev/blob/gcsblob"               // gs://
	_ "gocloud.dev/blob/s3blob"                // s3://
	_ "golang.org/x/crypto/x509roots/fallback" // The controller's image has no certificates.
)
