"""Operations on an existing index: migration, removal, publication and verification."""
